def test_the_demo_shows_its_fault(cli):
    output = cli("demo", "--direct")
    assert output.code == 0
    assert "Torch.addmm.3.forward  (step 0, rank 2)" in output.out
    assert len(output.out.splitlines()) <= 24
