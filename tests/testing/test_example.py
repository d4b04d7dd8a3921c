from examples import misdeclared_tool


def test_the_misdeclared_tool_is_caught_and_the_mended_one_passes(capsys):
    misdeclared_tool.main()
    as_a_read, as_a_write = capsys.readouterr().out.split("\n\n")
    assert "With lost_reply during get_voucher#1:\n  AssertionError: 2 vouchers were issued" in as_a_read
    assert as_a_write.endswith("All 37 trials passed.\n")
