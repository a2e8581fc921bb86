import json
import textwrap

import pytest
from support.scripts import ENVIRONMENT, command


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])

    def find(source, *arguments, as_json=True, code=0):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        return command("find-syncs", *["--json"] * as_json, "train.py", *arguments, code=code, cwd=tmp_path)

    return find


def test_it_ranks_the_users_lines_and_leaves_out_false_alarms(find):
    source = """
        import sys, threading, torch, busylog
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return torch.ones(2) * torch.rand(()).item()
        model, device = torch.nn.Linear(2, 1).to("cpu"), torch.device("cpu")
        optimizer, bus = torch.optim.AdamW(model.parameters()), busylog.Bus(None, [])
        for batch in torch.utils.data.DataLoader(Data(), shuffle=True):
            loss = model(batch.to(device)).sum()
            loss.backward(); optimizer.step()
            bus.emit(busylog.Metrics({"loss": loss}))
            loss.item()  # .item()
        x = torch.ones(())
        float(x)  # float()
        if x > 0: pass  # if tensor:
        print(x)  # printing a tensor
        f"{x:.2f}"  # printing a tensor
        x.tolist()  # .tolist()
        x.numpy()  # .numpy()
        [1][: x.long()]  # a tensor as an index
        (x + 1).cpu().mean().item()  # .cpu()
        host = (x + 1).to("cpu")  # .cpu()
        host.item(); Data()[0]
        torch.cpu.synchronize()  # synchronize()
        thread = threading.Thread(target=lambda: int(x)); thread.start(); thread.join()  # int()
        assert torch.compile(lambda y: y.to(torch.half) * 2, backend="eager", fullgraph=True)(x).ndim == 0
        sys.exit(int(sys.argv[2]))
    """
    report = json.loads(find(source, "--code", 3, code=3).stdout)
    lines = textwrap.dedent(source).splitlines()
    expected = [(number, line.partition("  # ")[2]) for number, line in enumerate(lines, 1) if "  # " in line]
    assert [(found["line"], found["call"]) for found in report["syncs"]] == expected
    assert (report["measured"], report["syncs"][0]["count"]) == (False, 4)


def test_ctrl_c_gives_the_report(find):
    result = find("import torch\ntorch.ones(()).item()\nraise KeyboardInterrupt", as_json=False, code=130)
    assert "train.py:2  .item(), 1 time\n    torch.ones(()).item()\n    Instead: log" in result.stderr


def test_with_a_device_it_times_real_waits_and_counts_torchs_own_findings(find):
    source = """
        import torch, warnings
        class OnDevice(torch.Tensor): is_cpu = False
        torch.ones(()).item()
        for _ in range(2): warnings.warn("called a synchronizing CUDA operation")
        torch.ones(()).as_subclass(OnDevice).item()
    """
    report = json.loads(find(source).stdout)
    found = [(each["line"], each["count"], bool(each["seconds"])) for each in report["syncs"]]
    assert (report["measured"], found) == (True, [(6, 1, True), (5, 2, False)])


def test_the_script_runs_as_it_would_alone(find):
    source = """
        import atexit, os, pickle, sys
        assert "torch" not in sys.modules and os.path.isabs(__file__)
        import torch
        class Mine: pass
        atexit.register(lambda: print("pickled", bool(pickle.dumps(Mine()))))
        os.chdir("/")
        torch.ones(()).item()
    """
    result = find(source)
    assert (json.loads(result.stdout)["syncs"][0]["source"], result.stderr) == (
        "torch.ones(()).item()",
        "pickled True\n",
    )
