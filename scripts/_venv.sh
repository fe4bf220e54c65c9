# Sourced by the other scripts. `use_venv EXTRA` makes .venv if it is missing, installs this checkout
# with that extra unless it is up to date, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_venv() {
    if [ ! -x .venv/bin/python ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and
            f"Expected Python 3.11 or newer, got {sys.version.split()[0]}. Set PYTHON to a newer one.")'
        "${PYTHON:-python3}" -m venv .venv
    fi
    if ! cmp -s pyproject.toml ".venv/.installed-$1"; then
        echo "Installing gpytorch-degp[$1] into .venv. The first time takes a few minutes."
        .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$1]"
        cp pyproject.toml ".venv/.installed-$1"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}
