from catsieve.core.plugins import load_plugin


def test_two_campaigns_load_their_own_modules_of_the_same_name(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "same_name.py").write_text(f"def get_name(): return {name!r}")
    names = [load_plugin("same_name:get_name", tmp_path / name, "key", "")() for name in "aba"]
    assert names == list("aba")


def test_local_module_does_not_shadow_an_installed_one(tmp_path):
    (tmp_path / "wave.py").write_text("raise SystemExit")
    assert load_plugin("wave.open", tmp_path, "key", "").__module__ == "wave"
