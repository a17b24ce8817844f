"""What `ddpjob run` leaves on a real terminal."""

import contextlib
import re

from support.local import DDPJOB, write_script
from support.terminal import Terminal


def on_a_terminal(folder, *arguments):
    with contextlib.closing(Terminal([DDPJOB, *arguments], folder)) as terminal:
        return terminal.ends(), terminal.shown


def test_a_terminal_gets_a_bar_and_lines_that_ranks_share_once(tmp_path):
    script = """
        import time, torch, ddpjob
        run = ddpjob.init()
        model, loader = run.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(80, 1)))
        print("[bold]the same[/nonsense]")
        print("my own:", run.rank)
        for x in run.steps(loader, 100):
            run.backward(model(x).mean())
            run.report(accuracy=1, loss=0.25)
            time.sleep(0.05)
    """
    code, shown = on_a_terminal(
        tmp_path, "run", "--metrics-port=0", "--workers-per-node=2", write_script(tmp_path, script)
    )
    assert code == 0, shown
    assert re.findall(r"\[[^[]*\] \[bold\]the same\[/nonsense\]", shown) == ["[2 ranks] [bold]the same[/nonsense]"]
    assert sorted(re.findall(r"\[rank (\d)\] my own: (\d)", shown)) == [("0", "0"), ("1", "1")]
    assert re.search(
        r"Running .* step \d+/100\s+loss 0.25 · \S+ steps/s · \S+ left · 0 restart\(s\) · no checkpoint", shown
    )
    assert re.search(r"Succeeded .* step 100/100\s+loss 0.25 · 0 restart\(s\) · checkpoint 100", shown)
    assert "==>" not in shown
