import itertools

import numpy as np
import pytest

import bibun as bb
from bibun.data import ArrayDataset, DataLoader, Dataset, Subset, random_split

X, Y = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(10, dtype=np.uint8)


def labels(batches):
    return [batch[1].tolist() for batch in batches]


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), bb.Variable(X)])
def test_batches_keep_order_and_dtype(x):
    batches = list(loader := DataLoader(ArrayDataset(x, Y), 4))
    assert labels(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] and len(loader) == 3
    np.testing.assert_array_equal(np.concatenate([batch[0] for batch in batches]), X, strict=True)
    assert not np.shares_memory(batches[0][0], X)


def test_drop_last():
    loader = DataLoader(ArrayDataset(X, Y), 4, drop_last=True)
    assert len(loader) == len(list(loader)) == 2


def test_shuffling_keeps_rows_together_and_follows_the_seed():
    loader = DataLoader(ArrayDataset(X, Y), 10, shuffle=True)
    bb.seed(0)
    (x, y), (_, second) = *loader, *loader
    np.testing.assert_array_equal(x, X[y])
    assert sorted(y) == list(Y) and list(y) != list(second)
    bb.seed(0)
    assert labels(loader) == [list(y)]


def test_arrays_are_batched_without_visiting_samples(monkeypatch):
    monkeypatch.setattr(ArrayDataset, "__getitem__", None)
    assert labels(DataLoader(Subset(Subset(ArrayDataset(X, Y), range(5, 10)), [4, 0, -2]), 2)) == [[9, 5], [8]]


def test_a_subclass_that_changes_its_samples_is_obeyed():
    class Doubled(ArrayDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, 2 * y

    assert labels(DataLoader(Subset(Doubled(X, Y), [1, 4]), 2)) == [[2, 8]]


def test_structured_samples_and_collate_fn():
    class Words(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"word": "abc"[index], "pair": (index, np.full(2, index / 2))}

    (batch,) = DataLoader(Words(), 3)
    np.testing.assert_equal(batch, {"word": ["a", "b", "c"], "pair": ([0, 1, 2], [[0, 0], [0.5, 0.5], [1, 1]])})
    assert list(DataLoader(Words(), 2, collate_fn=len)) == [2, 1]


@pytest.mark.parametrize(("lengths", "sizes"), [([7, 3], [7, 3]), ([0.75, 0.25], [8, 2]), ([0, 0.55, 0.45], [0, 6, 4])])
def test_random_split(lengths, sizes):
    parts = random_split(ArrayDataset(X, Y), lengths, np.random.default_rng(0))
    assert [len(part) for part in parts] == sizes
    assert sorted(label for part in parts for _, label in part) == list(Y)


@pytest.mark.parametrize("generator", [np.random.default_rng, type(bb.random)])
@pytest.mark.parametrize("taken", [0, 1, 3, 4])
def test_a_loader_resumes(taken, generator, tmp_path):
    first, second = (DataLoader(ArrayDataset(X, Y), 4, True, generator=generator(seed)) for seed in (0, 1))
    epoch = iter(first)
    list(itertools.islice(epoch, taken))
    bb.save(first, tmp_path / "loader")
    expected = labels(epoch if taken < 4 else first), labels(first)
    second.load_state_dict(bb.load(tmp_path / "loader"))
    assert (labels(second), labels(second)) == expected


def test_a_loop_that_was_left_starts_afresh():
    loader = DataLoader(ArrayDataset(X, Y), 4)
    next(iter(loader))
    assert labels(loader)[0] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ArrayDataset(X, Y[:3]), r"\(10, 2\), \(3,\)"),
        (lambda: DataLoader((X, Y)), "ArrayDataset"),
        (lambda: DataLoader(X, 0), "batch_size"),
        (lambda: DataLoader(X, num_workers=2), "num_workers"),
        (lambda: list(DataLoader(X, 11, drop_last=True)), "no batch"),
        (lambda: list(DataLoader([np.ones(2), np.ones(3)], 2)), "collate_fn"),
        (lambda: random_split(X, [3, 3]), "add up to 10"),
        (lambda: Subset(X, [10]), "index 10"),
        (lambda: Subset(X, Y > 3), "flatnonzero"),
        (lambda: DataLoader(X, 2).load_state_dict(DataLoader(X[:5], 3).state_dict()), "(?s)samples.*batch_size"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        make()


def test_a_dict_of_columns_is_refused():
    with pytest.raises(TypeError, match="ArrayDataset"):
        DataLoader({"x": np.ones(3), "y": np.ones(3)})


def test_a_loop_over_a_loader_compiles():
    loader = DataLoader(ArrayDataset(values := np.arange(6.0)), batch_size=4)
    total = bb.compile(lambda: sum(batch.max() for (batch,) in loader))
    assert [total() for _ in range(3)] == [8] * 3
    values *= 2
    assert total() == 16
