import random
import re
import shutil

import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.plan import Decision, Edit, Plan
from support import missing, v1

MARKUP = '</script><!--<img src=x onerror="document.title=1">&amp;$style'


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    if not shutil.which("chromium"):
        missing("chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    page, path = browser.new_page(viewport={"width": 1400, "height": 850}), tmp_path / "plan.html"
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def show(plan):
        plan.save(path)
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def plan_of(decisions, **fields):
    return Plan("graph", "allow_mix_precision", "a CPU", tuple(decisions), **fields)


def colour(locator):
    return locator.evaluate("box => getComputedStyle(box).backgroundColor")


def test_a_user_finds_why_an_op_stayed_in_float32(show):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [8, 8], name="x")
        with tf.name_scope("attention"):
            scores = tf.nn.softmax(tf.matmul(x, x, name="scores"), name="weights")
        with tf.name_scope("head"):
            tf.matmul(scores, x, name="logits")
    plan = castwise.rewrite(graph.as_graph_def(), precision_mode="allow_mix_precision").plan
    page = show(plan)
    assert page.inner_text("#headline") == plan.headline()
    assert page.locator(".scope b").all_inner_texts() == ["attention/"]
    assert page.locator("#graph path").count() == 3

    page.click(".scope:has-text('attention')")
    scores, weights = (page.locator(f".op:has-text('{name}')") for name in ("scores", "weights"))
    assert colour(scores) != colour(weights)
    assert scores.bounding_box()["y"] < weights.bounding_box()["y"]
    weights.click()
    assert plan["attention/weights"].reason in page.inner_text("#reason")

    page.click("#details .row:has-text('head/logits')")
    assert page.locator("#trail button").all_inner_texts() == ["graph"]
    assert page.inner_text(".selected span") == "head/logits"
    page.click("#types button:has-text('float16')")
    assert page.locator("#results .row").count() == len(plan.lowered) == 2
    page.click("text=Clear")
    page.click(f"#results .row:has-text('{plan['attention/weights'].reason}')")
    assert page.inner_text("#results").startswith("attention/weights")


@pytest.mark.models
def test_a_real_model_opens_on_its_layers_and_leads_to_a_rule(show):
    import transformers

    model = transformers.TFAutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    head = {"nodes": {f"{model.name}/MatMul": "float32"}}
    forward = castwise.function(
        lambda ids: model(ids).logits, "allow_mix_precision_bf16", policy=head, target="cpu-bf16"
    )
    forward.get_concrete_function(tf.TensorSpec([16, 8], tf.int32))
    page = show(castwise.plans()[-1])
    assert page.inner_text("h1") == model.name and page.title().startswith(model.name)
    assert {f"h_._{i}/" for i in range(6)} <= set(page.locator(".scope b").all_inner_texts())
    assert not page.locator(".op:has-text('_Arg'), .op:has-text('NoOp')").count()

    page.click("#results .row >> nth=0")
    assert "your rule" in page.inner_text("#reason") and re.search(
        r"47\.\d% of matrix", page.inner_text("#details")
    )
    assert page.inner_text("#policy") == f'policy={{"nodes": {{"{model.name}/MatMul": "allow"}}}}'
    page.click(".scope:has-text('transformer/')")
    for scope in ("h_._3", "attn"):
        page.click(f".scope:has-text('{scope}')")
    page.click(".op:has-text('Softmax')")
    assert "probabilities" in page.inner_text("#reason")


def test_layers_are_drawn_in_the_order_of_the_data(show):
    """As Grappler leaves them: each reads one layer's constant, and writes its statistics at the end."""
    layers = [f"model/layer_{number}" for number in random.Random(0).sample(range(20), 20)]
    decisions, last = [Decision(f"{layers[9]}/epsilon", "Const", "float32", "")], ("x",)
    decisions.append(Decision("x", "Placeholder", "float32", ""))
    for layer in layers:
        inputs = (*last, decisions[0].name)
        decisions.append(Decision(f"{layer}/conv", "Conv2D", "float32", "", flops=1, inputs=inputs))
        decisions.append(Decision(f"{layer}_relu/Relu", "Relu", "float32", "", inputs=(f"{layer}/conv",)))
        last = (decisions[-1].name,)
    decisions += [
        Decision(f"{layer}/update", "AssignSub", "float32", "", inputs=(f"{layer}/conv",))
        for layer in layers[::-1]
    ]
    page = show(plan_of(decisions))
    boxes = page.locator(".box").evaluate_all("all => all.map(b => [b.offsetTop, b.firstChild.textContent])")
    wanted = [name for layer in layers for name in (f"{layer[6:]}/", f"{layer[6:]}_relu/Relu")]
    assert [name for _, name in sorted(boxes)] == wanted and len({top for top, _ in boxes}) == 40
    assert page.locator("#graph path").count() == 39


def test_markup_in_any_field_stays_text(show):
    decisions = [
        Decision(f"__proto__/{MARKUP}", MARKUP, "float32", MARKUP, MARKUP, function=MARKUP),
        Decision("constructor", "Relu", MARKUP, "why", function=MARKUP, inputs=(f"__proto__/{MARKUP}",)),
    ]
    edits = (Edit("guard", MARKUP, MARKUP),)
    plan = Plan(MARKUP, MARKUP, MARKUP, tuple(decisions), edits, why_unchanged=MARKUP)
    page = show(plan)
    page.click("#results .row:has-text('1 change')")
    assert page.locator("#details > *").all_inner_texts() == [MARKUP, MARKUP]
    page.fill("#search", "<img __proto__")
    page.click("#results .row")
    assert page.inner_text("#name") == f"__proto__/{MARKUP}"
    assert page.inner_text("#reason") == f"Why: {MARKUP}"
    assert page.inner_text("#details .row").startswith("constructor")
    assert page.title() == f"{MARKUP}: castwise plan"
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("name", ["op_{i}", "block_{block}/op_{i}"])
def test_ten_thousand_ops_are_all_in_reach_of_a_small_page(show, name):
    names = [name.format(i=i, block=i // 50) for i in range(10_000)]
    page = show(
        plan_of(
            Decision(
                each, "Relu", "float32", "a reason", f"detail {i}", inputs=tuple(names[max(i - 1, 0) : i])
            )
            for i, each in enumerate(names)
        )
    )
    page.fill("#search", "relu")
    assert page.inner_text("#found").startswith("10,000 ops found")
    page.click("text=Show more")
    assert page.locator("#results .row").count() == 200
    assert page.locator("body *").count() < 3000

    page.fill("#search", "op_9876")
    page.click("#results .row")
    assert "detail 9876" in page.inner_text("#details")
    selected = page.locator(".selected")
    assert selected.inner_text().startswith("op_9876")
    assert 0 < selected.bounding_box()["y"] < 850


def test_a_wide_scope_is_paged(show):
    page = show(plan_of(Decision(f"op_{i}", "Const", "", "no floats") for i in range(301)))
    page.click("#pager >> text=Next")
    assert page.locator(".op span").all_inner_texts() == ["op_300"]


def test_loose_ops_do_not_bury_the_scopes(show):
    names = ["model/a", "model/b", *(f"result_{i}" for i in range(200))]
    page = show(plan_of(Decision(name, "Identity", "float32", "a reason") for name in names))
    assert page.locator(".box b").all_inner_texts() == ["model/", "(Identity ops)/"]
    page.click(".scope:has-text('Identity')")
    assert page.locator(".op").count() == 200


def test_an_empty_plan_says_why(show):
    page = show(plan_of([], why_unchanged="the graph has no matrix ops"))
    assert "no matrix ops" in page.inner_text("#headline")
