import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from portkit import InputError
from portkit.quantization.budget import Option, Size, choose_types_within_budget

pytestmark = pytest.mark.quick
CHOICES = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 100)), min_size=1, max_size=4)


@pytest.mark.parametrize(
    ("text", "count"),
    [("1234", 1234), ("4.5GB", 4_500_000_000), ("1.5 MiB", 1_572_864), ("800m", 8 * 10**8), ("4.25bpw", 425)],
)
def test_a_size(text, count):
    assert Size.parse(text).in_bytes(800) == count


@pytest.mark.parametrize("text", ["", "-1GB", "1e9", "nan", "4,5GB", "GB", "q4_k_m", "9" * 5000])
def test_what_is_no_size(text):
    with pytest.raises(InputError, match=r"4\.5GB"):
        Size.parse(text)


@given(st.lists(CHOICES, min_size=1, max_size=4), st.integers(0, 60))
def test_spending_stays_in_the_budget_and_within_one_tensor_of_the_best(tensors, spare):
    options = {str(i): [Option("", *pair) for pair in each] for i, each in enumerate(tensors)}
    budget = spare + sum(min(each)[0] for each in tensors)
    chosen = choose_types_within_budget(options, budget).values()
    fitting = (each for each in itertools.product(*tensors) if sum(size for size, _ in each) <= budget)
    best = min(sum(loss for _, loss in each) for each in fitting)
    widest = max(max(loss for _, loss in each) - min(loss for _, loss in each) for each in tensors)
    assert sum(each.size for each in chosen) <= budget and sum(each.loss for each in chosen) <= best + widest
