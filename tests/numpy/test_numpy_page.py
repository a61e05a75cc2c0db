from tests.numpy.listing import PAGE, current_page


def test_the_page_lists_what_the_table_holds():
    assert PAGE.read_text() == current_page(), "run: python -m tests.numpy.listing"
