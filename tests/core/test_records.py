from dataclasses import field, replace

from kvserve.core.records import record


@record
class Point:
    x: int
    note: str = field(default="", compare=False)


@record
class Pixel(Point):
    pass


def test_a_record_compares_hashes_and_prints_as_a_frozen_dataclass_does():
    assert {Point(1), Point(1, "same"), Point(2), Pixel(1)} == {Point(1), Point(2), Pixel(1)}
    assert Point(1) not in (Pixel(1), Point(2), 1)
    assert repr(replace(Pixel(1), x=2)) == "Pixel(x=2, note='')"
