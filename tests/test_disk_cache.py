"""The prefix cache on disk, over the fake backend. Each `with` block is one life of the server."""

import errno
import os
import random
import shutil
import stat

import pytest

from support.fake import hold_first_step, outcome, rig
from tokenloom.cache_folder import CacheFolder
from tokenloom.engine import disk_cache
from tokenloom.engine.checkpoints import CheckpointReason
from tokenloom.errors import SetupError
from tokenloom.events import Finish
from tokenloom.options import Options
from tokenloom.serving.inputs import RawPrompt

LARGE = 1 << 30  # bytes in a page, so that there are no checkpoints at regular intervals
KINDS = {
    "full": {},
    "window": {"window": 13, "window_bytes": LARGE},
    "state": {"states": 100, "state_bytes": LARGE},
    "all": {"window": 6, "states": 100, "state_bytes": LARGE},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
PROMPT = [1, 2, 3] * 30 + [0, 4, 4, 4] + [5] * 9  # the end token makes a checkpoint at 91
OPTIONS = Options(seed=1, max_tokens=20, logprobs=2, ignore_eos=True)


def life(kind, folder, **settings):
    return rig(context=2000, cache_budget=1000 * LARGE, disk=folder, **KINDS[kind] | settings)


def ask(made, prompt=PROMPT, options=OPTIONS, owner="ann"):
    """The answer, and how many of the prompt's tokens were cached."""
    batches = list(made.submit([RawPrompt(prompt)], options, owner))
    usage = next(event.usage for batch in batches for event in batch if isinstance(event, Finish))
    return outcome(batches)[0], usage.cached_tokens


def once(kind, folder, prompt=PROMPT, options=OPTIONS, owner="ann", **settings):
    with life(kind, folder, **settings) as made:
        return ask(made, prompt, options, owner)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@every_kind
def test_a_prompt_and_its_answer_outlive_a_restart_with_the_same_bits(kind, tmp_path):
    first, cached = once(kind, tmp_path)
    assert cached == 0
    again, cached = once(kind, tmp_path)
    assert again == first and cached >= 91
    next_turn = PROMPT + [token[1] for token in first["tokens"]] + [6, 7]
    answer, cached = once(kind, tmp_path, next_turn)
    assert answer == once(kind, None, next_turn)[0] and cached >= len(PROMPT) + 16


@every_kind
def test_the_shortest_prompts_get_the_same_answers_too(kind, tmp_path):
    prompts = [PROMPT[:length] for length in range(1, 10)]
    with life(kind, None) as plain, life(kind, tmp_path) as made:
        assert [ask(made, prompt)[0] for prompt in prompts] == [ask(plain, prompt)[0] for prompt in prompts]


@every_kind
def test_the_disk_adds_to_what_memory_has(kind, tmp_path):
    expected, _ = once(kind, tmp_path)
    with life(kind, tmp_path) as made:
        ask(made, PROMPT[:30], Options(max_tokens=1))
        answer, cached = ask(made)
        assert answer == expected and cached >= 91


@every_kind
def test_a_slow_disk_lets_others_go_on(kind, tmp_path, monkeypatch):
    expected, _ = once(kind, tmp_path)
    clock = iter(range(10**9))
    monkeypatch.setattr(disk_cache, "_READING_SECONDS", 2.5)
    monkeypatch.setattr(disk_cache, "time", type("Time", (), {"monotonic": clock.__next__, "time_ns": lambda: 10**18}))
    with life(kind, tmp_path) as made:
        gate = hold_first_step(made)
        restored = made.submit([RawPrompt(PROMPT)], OPTIONS, "ann")
        other = made.submit([RawPrompt([6, 6])], Options(max_tokens=5, ignore_eos=True))
        gate.set()
        assert outcome(other)[0]["end"][2] == 5 and outcome(restored)[0] == expected
        assert made.backend.steps[:6] == [1, 2, 1, 1, 1, 1]
        assert sum(made.backend.steps) < 45


@pytest.mark.parametrize(
    "other", [{"owner": "bob"}, {"identity": "another"}, {"options": Options(max_tokens=1, cache_salt="x")}], ids=str
)
def test_another_key_model_or_salt_finds_nothing(other, tmp_path):
    once("all", tmp_path)
    assert once("all", tmp_path, **other)[1] == 0


def flip_a_bit(path, others):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path, others: path.write_bytes(path.read_bytes()[:-2]),
    "empty": lambda path, others: path.write_bytes(b""),
    "gone": lambda path, others: path.unlink(),
    "a later version": lambda path, others: path.write_bytes(path.read_bytes().replace(b"\0\1", b"\0\2", 1)),
    "another's contents": lambda path, others: shutil.copyfile(others[0], path),
}


@every_kind
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_anew(kind, damage, tmp_path):
    expected, _ = once(kind, tmp_path)
    _, whole = once(kind, tmp_path)
    checkpoints = [path for path in files_in(tmp_path) if path.suffix == ".checkpoint"]
    pages = [path for path in files_in(tmp_path) if path.suffix == ".page"]
    random.Random(0).shuffle(pages)
    for path in checkpoints or pages[:12]:
        DAMAGE[damage](path, pages[12:])
    answer, cached = once(kind, tmp_path)
    assert answer == expected and cached < whole
    answer, cached = once(kind, tmp_path)
    assert answer == expected and cached >= whole


def test_a_damaged_page_below_a_checkpoint_is_a_miss(tmp_path):
    expected, _ = once("all", tmp_path)
    for path in files_in(tmp_path):
        if path.suffix == ".page":
            flip_a_bit(path, [])
    assert once("all", tmp_path) == (expected, 0)


def test_a_full_disk_fails_no_request_and_leaves_nothing_behind(tmp_path, monkeypatch, caplog):
    def refuse(source, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        answer, _ = once("all", tmp_path)
    assert not files_in(tmp_path) and caplog.text.count("No space left") == 1
    assert once("all", tmp_path) == (answer, 0)


def test_the_size_limit_holds_and_drops_the_ends_of_the_oldest_prompts_first(tmp_path):
    (tmp_path / "tmp1234.partial").write_bytes(b"left by a kill")
    prompts = [[letter] * 200 for letter in (1, 2, 3)]
    short = Options(max_tokens=1)
    with life("full", tmp_path, disk_bytes=6000) as made:
        for index in (0, 1, 0, 2):
            ask(made, prompts[index], short)
    assert sum(path.stat().st_size for path in files_in(tmp_path)) <= 6000
    assert {path.suffix for path in files_in(tmp_path)} == {".page"}
    cached = [once("full", tmp_path, prompt, short)[1] for prompt in prompts]
    assert cached[0] == cached[2] == 196 and 0 < cached[1] < 196


def test_a_long_conversation_does_not_push_out_its_system_prompts_checkpoint(tmp_path):
    system = [1, 2, 3] * 7 + [0]
    with life("state", tmp_path, disk_bytes=4000) as made:
        made.inputs._resume_points.find = lambda prompt, options: {len(system): CheckpointReason.SHARED}
        for turn in range(1, 120):
            ask(made, system + [5] * turn, Options(max_tokens=1))
    assert once("state", tmp_path, system + [6] * 20)[1] == len(system)


def test_the_folder_may_be_deleted_while_it_runs(tmp_path):
    with life("all", tmp_path / "pages") as made:
        (tmp_path / "pages").rmdir()
        ask(made)
    assert once("all", tmp_path / "pages")[1] >= 91


def test_what_a_kill_has_left_goes_once_no_process_can_still_be_writing_it(tmp_path):
    for name in ("old.partial", "new.partial", "old.page"):
        (tmp_path / name).write_bytes(b"half")
        if name.startswith("old"):
            os.utime(tmp_path / name, (1e9, 1e9))
    assert CacheFolder(tmp_path, 100).trim(100) == 8
    assert [path.name for path in files_in(tmp_path)] == ["new.partial", "old.page"]


def test_only_the_owners_account_can_read_it(tmp_path):
    tmp_path.chmod(0o755)
    once("all", tmp_path)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (tmp_path, *tmp_path.rglob("*")))


def test_a_folder_that_someone_else_controls_is_refused(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="is a link"):
        CacheFolder(tmp_path / "link", 1)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(SetupError, match="another account"):
        CacheFolder(tmp_path, 1)
