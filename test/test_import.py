"""What importing the package costs."""

import subprocess
import sys


def test_slow_dependencies_are_imported_only_when_they_are_used():
    slow = "scipy.stats scipy.optimize scipy.linalg scipy.special scipy.signal sklearn pandas joblib torch._dynamo"
    program = (
        "import sys, gpytorch; before = set(sys.modules); import gpytorch_degp; "
        "print(*(set(sys.modules) - before).intersection(sys.argv))"
    )
    found = subprocess.run([sys.executable, "-c", program, *slow.split()], capture_output=True, text=True, check=True)
    assert not found.stdout.split(), (
        "Write `import scipy`, which loads its parts on first use, or import in a function."
    )
