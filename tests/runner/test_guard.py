import sys
from threading import current_thread

from confssl.runner.guard import Guard


def test_preloaded_modules_are_imported_outside_the_timeout(tmp_path, monkeypatch):
    (tmp_path / "slow_to_load.py").write_text("import threading\nthread = threading.current_thread()")
    monkeypatch.syspath_prepend(tmp_path)
    guard = Guard(60, preload=["slow_to_load"])
    # With a timeout, the step runs in a separate thread, and only that thread is timed.
    import_thread, step_thread = guard.run(lambda: (sys.modules["slow_to_load"].thread, current_thread()))
    assert import_thread is current_thread() is not step_thread
