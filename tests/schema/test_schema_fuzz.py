from tests.fuzz import schemas


def test_every_text_gives_a_schema_or_a_schema_error():
    tally = schemas.run(3000, seed=0)
    assert tally["parsed"] > 600
    assert tally["refused"] > 600
