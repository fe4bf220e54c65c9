"""The formulas that stand in for operations that ONNX Runtime lacks, against PyTorch's own."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from gpytorch_degp.prediction.portable import PortableOperations

SIZES = torch.logspace(-12, 12, 400, dtype=torch.float64)
ANY, NEAR = torch.cat([-SIZES, SIZES[:1] * 0, SIZES]), torch.linspace(-25, 25, 1001, dtype=torch.float64)
COSINES = torch.cat([NEAR / 25, 1 - SIZES[:200], SIZES[:200] - 1])
CASES = {
    "acos": (torch.acos, COSINES),
    "acos in place": (lambda x: x.clone().acos_(), COSINES),
    "arcsin": (torch.arcsin, COSINES),
    "atan": (torch.atan, ANY),
    "asinh": (torch.Tensor.asinh, ANY),
    "sinh": (torch.sinh, NEAR),
    "cosh": (torch.cosh, NEAR),
    "erf": (torch.erf, NEAR),
    "erfc": (torch.special.erfc, NEAR),
    "ndtr": (torch.special.ndtr, NEAR[400:]),
    "ndtri": (torch.special.ndtri, torch.cat([SIZES[:190], 1 - SIZES[:190]])),
    "softplus": (lambda x: functional.softplus(x, threshold=50), NEAR),
    "logsigmoid": (functional.logsigmoid, NEAR),
    "lgamma": (torch.lgamma, SIZES),
    "cdist": (lambda x: torch.cdist(x[:20].view(10, 2), x[-20:].view(10, 2)), NEAR),
}


def test_a_graph_squeezes_only_dimensions_of_size_one():
    def squeezed(x):
        with PortableOperations():
            return x.squeeze(-1).squeeze(0)

    graph = make_fx(squeezed)(torch.zeros(1, 3, 2)).graph
    assert [node.args[1] for node in graph.nodes if node.op == "call_function"] == [0]


@pytest.mark.parametrize("name", CASES)
def test_each_formula_has_ten_digits(name):
    function, x = CASES[name]
    with PortableOperations():
        found = function(x)
    assert not torch.equal(found, function(x))  # It is another formula.
    torch.testing.assert_close(found, function(x), rtol=1e-10, atol=1e-11 if name == "lgamma" else 1e-300)
