"""For every op, problems and the wrong results that a faulty kernel would give on them.

Results come from the references, so no kernel runs. A corruption is given the right results and the
arguments, and returns what a kernel with that fault would.
"""

from tests.checks.corruptions import attention, caches, experts, matmul, mlp, rows

CORRUPTIONS = {
    problem: faults
    for family in (attention, caches, experts, matmul, mlp, rows)
    for problem, faults in family.CORRUPTIONS.items()
}
"""By the op, the problem's name and a function that makes its arguments."""
