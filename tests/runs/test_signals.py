import signal

import pytest

from torchlmdp.runs.signals import StopSignals


def test_a_first_signal_waits_and_a_second_does_not(capsys):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop, StopSignals("Stopped.") as signals:
        signal.raise_signal(signal.SIGTERM)
        assert signals.pending == signal.SIGTERM and not capsys.readouterr().err
        signal.raise_signal(signal.SIGINT)
    assert stop.value.code == 130 and "Stopped." in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_simulator_that_the_signal_ended_is_a_stop_and_no_failure():
    with pytest.raises(SystemExit) as stop, StopSignals("Stopped."):
        signal.raise_signal(signal.SIGTERM)
        raise BrokenPipeError
    assert stop.value.code == 143


def test_a_launchers_own_handler_decides():
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        with StopSignals("Stopped.") as signals:
            signal.raise_signal(signal.SIGTERM)
            assert not seen
            signals.act()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM]
