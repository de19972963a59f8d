import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("classify_shapes.py --steps 120", 0.6),
        ("detect.py --steps 500", 0.3),
        ("predict_field.py --steps 250", 0.8),
        ("learn_forces.py --steps 250", 0.8),
        ("hybrid.py --backend builtin", 0.6),
        pytest.param("hybrid.py", 0.6, marks=pytest.mark.cluster),
    ],
)
def test_it_learns(run_example, command, least):
    assert float(run_example(*command.split()).split()[-1]) > least
