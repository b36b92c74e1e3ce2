"""The comparisons of `make check-upgrade`, which must be able to fail."""

from upgrade.compare import changed_values, lost_fields


def test_a_field_that_is_lost_or_has_another_type_is_named_once():
    old = {"a": {"b": 1}, "c": 1, "d": 1, "e": "x", "events": [{"type": "end", "f": True}]}
    new = {"c": "1", "d": 1.5, "e": None, "events": [{"type": "end"}, {"type": "new", "f": True}]}
    assert dict(lost_fields(old, new)) == {
        ".a": "was object, and is missing",
        ".c": "was integer, and is string",
        ".d": "was integer, and is number",
        ".e": "was string, and is null",
        ".events[end].f": "was boolean, and is missing",
    }
    assert dict(lost_fields([{"a": None}], [])) == {"[]": "was object, and is missing"}


def test_what_an_old_program_still_reads_is_no_loss():
    old = {"error": None, "seconds": 0.5, "warnings": ["slow"]}
    new = {"error": "why", "seconds": 2, "warnings": [], "more": 1}
    assert list(lost_fields(old, new)) == []


def test_a_changed_value_is_named_and_a_new_key_is_not():
    old = {"rows": [1, 2], "vms": [{"ctx": 2048, "autostart": True, "model": None}]}
    new = {"rows": [1], "vms": [{"ctx": 4096, "autostart": 1, "more": 1}]}
    assert dict(changed_values(old, new)) == {
        ".rows": "had 2 items, and has 1",
        ".vms[0].ctx": "was 2048, and is 4096",
        ".vms[0].autostart": "was True, and is 1",
        ".vms[0].model": "was None, and is missing",
    }
