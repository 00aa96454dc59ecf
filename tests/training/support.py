from overlay_guard.training import trainer


def interrupt_at(monkeypatch, index):
    """Save after every step and press Ctrl-C once, at this one. Returns the steps begun."""
    real_step, steps = trainer.train_step, []

    def run_step(*arguments):
        steps.append(arguments)
        if len(steps) == index:
            raise KeyboardInterrupt
        return real_step(*arguments)

    monkeypatch.setattr(trainer, "train_step", run_step)
    monkeypatch.setattr(trainer, "_SAVE_INTERVAL_SECONDS", 0)
    return steps
