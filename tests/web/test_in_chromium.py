"""The live page and the report, in a real browser."""

import itertools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from page_kit import MARKUP, Contest, data_in, failed, fetch, photographer, shoot, span, write_run

import rollpool as rp
from rollpool.runs.report.writing import write_report
from support.chromium import chromium
from support.model import calls
from support.processes import ROLLPOOL, wait_until
from support.quiz import Question, Walk

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]
TOKEN = "0123456789+bc/e="
BLOCKED = re.compile("Content Security Policy|Trusted")
# Where on the timeline a colour of the theme is drawn, or null.
FIND_COLOUR = """name => {
  const canvas = document.querySelector("canvas");
  if (!canvas?.width) return null;
  const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(name).slice(1), 16) * 256 + 255;
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const pixels = new DataView(data.buffer);
  for (let n = 0; n < data.length / 4; n++) {
    if (pixels.getUint32(n * 4) !== wanted) continue;
    return { x: n % canvas.width, y: Math.floor(n / canvas.width) };
  }
  return null;
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on a script error, or on anything that the page's own policy had to block."""
    page, problems = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.set_default_timeout(90_000)
    page.asked = []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda said: BLOCKED.search(said.text) and problems.append(said.text))
    yield page
    page.close()
    assert not problems


def drawn(page, colour):
    return wait_until(lambda: page.evaluate(FIND_COLOUR, f"--{colour}"), colour, 90)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sees(page, text, within="main"):
    page.locator(within).get_by_text(text).first.wait_for()


def table_of(page):
    return [line.split("\t") for line in page.locator(".trace tbody tr").all_inner_texts()]


def open_report(page, tmp_path, *runs, most_bytes=1 << 20):
    folders = [write_run(tmp_path / f"run{n}", run) for n, run in enumerate(runs)]
    write_report(folders, tmp_path / "out.html", most_bytes)
    page.goto((tmp_path / "out.html").as_uri())


def test_a_rollout_is_watched_turn_by_turn_through_a_lost_worker(page, model):
    gates = model.gate(), model.gate(), model.gate()
    model.script = photographer(*gates)
    with rp.Pool(workers=1, http=0) as pool:
        page.goto(pool.url)
        future = shoot(pool, model, id="watched")
        page.get_by_role("link", name="watched").click()
        sees(page, "Turns appear here")
        gates[0].open()
        sees(page, MARKUP, ".tool-call")
        os.kill(pool.status()["workers"][0]["pid"], signal.SIGKILL)
        gates[1].open()
        sees(page, "Here it is.")
        wait_until(lambda: page.evaluate("document.querySelector('.message img').naturalWidth"))
        gates[2].open()
        trace = future.result(90)
        sees(page, "framed", ".trace")
        sees(page, "2 attempts", ".trace")

        press(page, "Tokens")
        sampled = [t for s in trace.samples() for t in zip(s.token_ids, s.loss_mask, strict=True)]
        shown = page.locator(".tokens .trained").all_inner_texts()
        assert shown == [str(token) for token, mask in sampled if mask]
        page.locator(".tokens .trained").first.hover()
        sees(page, "logprob -0.25", ".tip")  # Of the "s" in "snap".
        press(page, "Conversation")
        press(page, "critic")
        sees(page, "A fine picture.")

        with pool.updating(version=1):
            pass
        shoot(pool, model).result(90)
        page.get_by_role("link", name="overview").click()
        assert drawn(page, "lost") and drawn(page, "retried")
        page.locator(".chart .line").first.wait_for(state="attached")
        assert all(url.startswith((pool.url.partition("#")[0], "data:")) for url in page.asked)
    sees(page, "The pool has ended", ".banner")


def test_what_the_reader_did_stays_while_a_rollout_grows_and_its_broker_dies(page, model):
    gates = [model.gate() for _ in range(3)]

    async def script(request):
        await gates[request.turn - 1].wait()
        reply = calls(("step", {}))
        said = {"content": f"turn {request.turn}", "reasoning_content": "pondering"}
        reply["choices"][0]["message"] |= said
        return reply if request.turn < 3 else "42"

    model.script = script
    with rp.Pool(workers=1, http=0) as pool:
        task = Question(prompt="long " * 1000 + "Needle  at the end")
        future = pool.submit(Walk(), task, model.agent(), id="kept")
        page.goto(f"{pool.url}&view=rollouts&rollout=kept&find=needle+at")
        gates[0].open()
        sees(page, "kept", ".list")
        page.get_by_text("Reasoning").click()
        page.get_by_role("button", name="Show all").click()
        page.get_by_text("turn 1").select_text()
        broker = pool.status()["pid"]
        gates[1].open()
        sees(page, "turn 2")
        assert page.evaluate("String(getSelection())") == "turn 1"
        assert page.get_by_text("pondering").first.is_visible()
        assert "Needle" in page.locator(".message").first.inner_text()

        os.kill(broker, signal.SIGSTOP)
        try:
            sees(page, "Cut off", ".top")  # A request would wait for 30 s.
            sees(page, "This is how things stood", ".banner")
        finally:
            os.kill(broker, signal.SIGKILL)
        sees(page, "Live", ".top")
        gates[2].open()
        assert future.result(90).reward == 1
        sees(page, "reward: exact")
        assert page.locator(".trace .badge", has_text="running").count() == 0

        press(page, "Details")
        page.reload()
        sees(page, "Attempts", ".trace")
        os.kill(pool.status()["pid"], signal.SIGKILL)
        page.reload()
        sees(page, "The rollout kept is gone")


def test_live_groups_have_their_final_rewards(page, model, tmp_path):
    last, replies = model.gate(), itertools.count()

    async def script(request):
        if request.turn == 1:
            return calls(("snap", {"subject": "the same"}))
        if (number := next(replies)) == 8:
            await last.wait()
        return f"reply {number}"

    model.script = script
    with rp.Pool(workers=1, http=0) as pool, ThreadPoolExecutor() as threads:
        run = threads.submit(
            lambda: list(pool.run(Contest(), model.agent(), rollouts=3, out=tmp_path))
        )
        try:
            page.goto(pool.url)
            sees(page, model.url, "table")
            page.get_by_role("link", name="rollouts").click()
            sees(page, "awaiting group", ".list")
        finally:
            last.open()
        traces = run.result(90)
        page.get_by_label("List").select_option("flat")
        sees(page, "no signal", ".list")
        assert page.locator(".item .prompt").all_inner_texts() == ["tied"]
        page.get_by_label("List").select_option("groups")
        page.get_by_role("link", name="1 to 2").click()
        sees(page, "The conversations part at turn 2")
        sees(page, "3 messages in common")
        ranked = {trace.id: trace for trace in traces if trace.task["prompt"] == "ranked"}
        for id, reward, _, rank, centred, turns, *_ in table_of(page):
            trace = ranked.pop(id.removesuffix("open"))
            assert (float(reward), float(rank)) == (trace.reward, trace.rewards["rank"])
            assert (float(centred), turns) == (trace.reward - 1.5, "2")
            sees(page, trace.last_reply, ".columns")
        assert not ranked

        page.get_by_label("Find").fill("tied")
        page.get_by_role("link", name="overview").click()
        page.get_by_role("link", name="Errors 3").click()
        sees(page, "1–3 of 3")  # noqa: RUF001
        page.locator(".item").first.click()
        sees(page, "the jury walked out")
    sees(page, f"The pool has ended. For a report: rollpool report {tmp_path}", ".banner")


def test_many_tabs_stay_live_and_all_learn_of_the_end(browser):
    with browser.new_context() as context:
        context.set_default_timeout(90_000)
        with rp.Pool(workers=1, http=0) as pool:
            for _ in range(7):  # A browser has six connections for them all.
                (page := context.new_page()).goto(f"{pool.url}&view=rollouts")
                sees(page, "Live", ".top")
        for page in context.pages:
            sees(page, "Ended", ".top")


def test_a_report_has_groups_and_forks(page, tmp_path):
    def member(group, reward, advantage, **more):
        return {"group_id": group, "reward": reward, "advantage": advantage, "step": 0, **more}

    run = [member("a", 1, 0.707), member("a", 0, -0.707, parent="r2", forked_at=1)]
    run += [member("b", 0.1 + 0.2, 0), member("b", 0.3, 0), member("b", None, None) | failed()]
    run += [member("c", 1, 0, id="r0", task={"prompt": "word " * 100 + "needle"})]
    open_report(page, tmp_path, run)
    page.get_by_role("link", name="rollouts").click()
    page.get_by_role("link", name="question 1").click()
    press(page, "Group")
    sees(page, "The conversations do not differ")
    assert [line[-5] for line in table_of(page)] == ["+0.707", "-0.707"]
    page.locator(".head").get_by_role("link", name="r2").click()
    sees(page, "no signal", ".trace")
    page.get_by_label("Find").fill("NEEDLE")
    sees(page, "of 1", ".foot")
    page.locator(".item").click()
    sees(page, "1 rollout ·")
    page.goto(page.url.replace("rollout=r0", "rollout=nobody"))
    sees(page, "has no rollout nobody")


def test_tallies_stragglers_and_the_reward_are_of_the_right_rollouts(page, tmp_path):
    quick = [{"span": span(n, n + 1), "step": 0, "reward": 0} for n in range(300)]
    quick[0]["attempts"] = 4
    slow = [{"span": span(n, n + 400), "taskset": "slow", "step": 1} for n in range(12)]
    open_report(page, tmp_path, quick + slow)
    sees(page, "0.06mean of the last 200")
    page.get_by_role("link", name="Retried 1 3 retries in all").click()
    sees(page, "of 1", ".foot")
    page.get_by_label("Show").select_option("stragglers")
    sees(page, "Nothing matches")


def test_run_serves_the_page_behind_a_token(page, model, cluster):
    gate = model.gate()

    async def script(request):
        await gate.wait()
        return "42"

    model.script = script
    flags = "-n", 1, "--workers", 1, "--model", "m", "--base-url", model.url, "--http", 0
    environment = os.environ | {"ROLLPOOL_HTTP_TOKEN": TOKEN}
    run = cluster.start([*ROLLPOOL, "run", "arithmetic", *flags], env=environment)
    announced = re.compile(r"watch this pool at (http://127\.0\.0\.1:\d+)")
    url = wait_until(lambda: announced.search(cluster.log.read_text()), "the URL", 90)[1]
    assert [fetch(f"{url}/page/{part}")[0] for part in ("state", "trace")] == [401, 401]
    page.goto(url)
    page.get_by_label("Token").fill("not the token")
    press(page, "Open")
    sees(page, "That token was refused")
    page.goto(f"{url}/#token={TOKEN}")
    assert drawn(page, "running")
    assert TOKEN not in page.url
    gate.open()
    run.communicate(timeout=90)
    assert run.returncode == 0
    sees(page, "The pool has ended. For a report: rollpool report /", ".banner")


def test_untrusted_text_stays_text(page, tmp_path, model):
    remote, drawing = f"{model.url}/picture.png", "data:image/svg+xml;base64,PHN2Zy8+"
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in (remote, drawing)]
    arguments = '{"n": 12345678901234567890, "constructor": 1}'
    made = [{"function": {"name": MARKUP, "arguments": arguments}}, {"function": 3}, None]
    messages = [
        {"role": "user", "content": [*pictures, None, 5, {"text": {"style": 1}}]},
        {"role": MARKUP, "content": f"{MARKUP}\x1b[2J\u202egnp", "tool_calls": made},
        {"role": {"click": 1}, "content": "x" * 100_000},
        {},
    ]
    trace = failed(MARKUP) | {
        "id": MARKUP,
        "task": {"prompt": MARKUP, MARKUP: MARKUP},
        "messages": messages,
        "branches": [{"parent": 0, "message": {"role": "assistant", "content": "Another way."}}],
        "metrics": {MARKUP: 1},
        "span": span(1, 2, MARKUP),
    }
    open_report(page, tmp_path, [trace])
    page.locator("canvas").click(position=drawn(page, "error"))
    sees(page, f"{MARKUP}␛[2J‹U+202E›gnp")  # noqa: RUF001
    sees(page, "12345678901234567890")
    assert page.get_by_text("Image not loaded").count() == 2
    press(page, "Show all 100,000 characters")
    press(page, "Branch 1")
    sees(page, "Another way.")
    press(page, "Details")
    sees(page, MARKUP, "dl")
    assert page.evaluate("[window.planted, document.querySelector('#planted, img')]") == [None] * 2
    assert page.asked == [(tmp_path / "out.html").as_uri()]


def test_two_runs_are_compared_side_by_side(page, tmp_path):
    def answered(n, reward):
        reply = {"role": "assistant", "content": f"answer {n} earns {reward}"}
        return {"reward": reward, "messages": [reply] * 4}

    first = [answered(n, 0) for n in range(20)]
    open_report(page, tmp_path, first, [answered(n, int(n >= 5)) for n in range(20)])
    sees(page, "B scores higher than A")
    sees(page, "+0.75", ".verdict")
    page.get_by_role("link", name="question 7").click()
    sees(page, "answer 7 earns 0")
    sees(page, "answer 7 earns 1")
    for order, listed in ("better", "of 15"), ("worse", "Nothing matches"):
        page.get_by_label("Order").select_option(order)
        sees(page, listed, ".foot")


def test_a_training_run_is_drawn_by_step(page, tmp_path):
    trained = [{"step": n, "reward": n / 40, "advantage": 0.25} for n in range(21)]
    open_report(page, tmp_path, [*trained, {"step": 20, "reward": 1.0, "dropped": "filtered"}])
    for title in "Reward by step", "Length by step":
        card = page.locator(".card", has_text=title)
        card.locator("path.line").nth(1).wait_for(state="attached")
        assert card.locator("svg text").all_text_contents()[3] == "0"  # After the three levels.
    sees(page, "0.75", ".pair")


def test_a_hundred_thousand_traces(page, tmp_path):
    def made(n):
        end = n / 100 + (200 if n == 4321 else 1 + n % 7 / 10)
        plain = {"span": span(n / 100, end, f"node:{n % 8}"), "tokens": [], "agent": {}}
        return plain | failed() if n == 99_998 else plain

    open_report(page, tmp_path, map(made, range(100_000)), most_bytes=200_000)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert drawn(page, "error") and drawn(page, "straggler")
    box = page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 700, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 800, box["y"] + 40)
    page.mouse.up()
    assert page.evaluate(FIND_COLOUR, "--error") is None
    press(page, "Reset zoom")
    page.locator("canvas").click(position=drawn(page, "error"))
    sees(page, "the server broke")

    sees(page, "of 100,000")
    assert page.locator(".item").count() == 50
    page.get_by_label("Show").select_option("stragglers")
    sees(page, "r4321", ".list")
    page.get_by_label("Show").select_option("")
    rows = data_in(tmp_path / "out.html")["index"]["runs"][0]["rows"]
    left_out = next(row for row in rows[77_777:] if "block" not in row)
    page.get_by_label("Find").fill(left_out["prompt"])
    page.get_by_role("link", name=left_out["id"]).click()
    sees(page, "left out to keep the report small")


def test_tokens_get_their_text_from_a_tokenizer_on_disk(page, tmp_path):
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate("_abcde")}, "_"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    open_report(page, tmp_path, [{"agent": {"model": str(tmp_path)}}])
    page.get_by_role("link", name="rollouts").click()
    page.locator(".item").click()
    press(page, "Tokens")
    classes = "spans => spans.map(span => `${span.textContent} ${span.className}`)"
    assert page.locator(".tokens span").evaluate_all(classes) == [
        "a masked",
        "b trained shade-1",
        "c trained shade-2",
        "d masked",
        "e trained shade-3",
    ]
