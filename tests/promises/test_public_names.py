from tests.promises import public_names


def test_nothing_that_was_promised_is_gone():
    assert sorted(public_names.pinned() - public_names.current()) == []


def test_whatever_is_new_is_promised_on_purpose():
    assert sorted(public_names.current() - public_names.pinned()) == [], "run python -m tests.promises.public_names"
