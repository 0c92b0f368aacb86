"""The web page, in a real browser."""

import contextlib
import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from gpulease.kube.api import LEDGERS
from tests.support.browser import CHROMIUM, chromium, links
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs Debian's package chromium"),
    pytest.mark.chart_values("devicePlugin.idleAfter=2s", of="nodes"),
]


@contextlib.contextmanager
def opened(cli, **context):
    """The page must raise no error, break no policy and call no other server."""
    with cli.started("ui", "--port=0", "--no-browser", "--min-age=0s") as running, chromium() as browser:
        page, errors, calls = browser.new_context(**context).new_page(), [], []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: calls.append(request.url))
        page.goto(link := links(running)[0])
        expect(page.get_by_text("● Live")).to_be_visible()
        yield page, running
        assert errors == [] and {httpx.URL(each).netloc for each in calls} == {httpx.URL(link).netloc}


def tab(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def ageless(text):
    return re.sub(r"\b\d+[ms](\d+s)?\b", "", text).split()


def test_an_admin_sees_cards_the_queue_teams_and_waste_as_the_commands_do(scene, gpulease):
    node, other = scene.node("16Gi", "16Gi"), scene.node("8Gi", model="<img src=x onerror=alert(1)>")
    team = scene.team({"guaranteed": 1}, namespaces=[scene.namespace])
    scene.running_pod("16Gi", name="chat", uses="4Gi", uuids=node.uuid(0))
    scene.running_pod("8Gi", name="nap", uses="3Gi", park=True, idle=True, uuids=node.uuid(1)).lease.wait_active()
    gpulease("park", "nap", "--hold")
    scene.running_pod("12Gi", name="lazy", idle=True, uuids=node.uuid(1))
    scene.pod("10Gi", name="first").wait_pending("WaitingForMemory")
    scene.pod("99Gi", name="huge").wait_pending("NeverFits")
    with opened(gpulease) as (page, _):
        cards = page.get_by_role("region", name=node.name)
        expect(cards.get_by_role("img").first).to_have_accessible_name("16Gi granted, 4Gi used, 0 free of 16Gi")
        bar, used = (cards.locator(each).first.bounding_box()["width"] for each in (".bar", ".bar .used"))
        assert used / bar == pytest.approx(0.25, abs=0.02)
        expect(cards.locator("li.parked")).to_contain_text("3Gi in host RAM, wakes with 8Gi")
        expect(cards.locator("li", has_text="lazy")).to_contain_text(re.compile(r"borrowed\s*idle \d"))
        expect(page.get_by_role("region", name=other.name)).to_contain_text("<img src=x onerror=alert(1)>")
        scene.api.patch(LEDGERS, other.name, None, {"spec": {"cordon": {"node": True}}})
        expect(page.get_by_role("region", name=other.name)).to_contain_text("cordoned")

        tab(page, "Queue")
        expect(page.locator(".waiter b")).to_have_text(["first", "huge"])
        for name in ("first", "huge"):
            expect(page.locator(".why")).to_contain_text(f"/{name} has waited")
            said = gpulease.shell("gpulease", "why", name).stdout.replace("  - ", "").replace("`", "")
            assert ageless(page.locator(".why").inner_text()) == ageless(said)
            page.get_by_role("link", name="huge").click()

        tab(page, "Teams")
        expect(page.get_by_role("region", name=team.name)).to_contain_text("1 guaranteed · 1.75 in use · 0.75 borrowed")
        tab(page, "Waste")
        expect(page.locator(".name b")).to_have_text(["Pod/lazy", "Pod/chat"])
        expect(page.locator("code").last).to_have_text(f"gpulease resize pod/chat --memory 5Gi -n {scene.namespace}")


def test_search_filters_and_links_work_by_keyboard_on_a_phone_in_the_dark(scene, gpulease):
    nodes = scene.node("16Gi"), scene.node("16Gi", model="T4")
    scene.running_pod("4Gi", name="a-long-name-" * 15 + "chat", on=nodes[0])
    scene.pod("99Gi").wait_pending("NeverFits")
    with opened(gpulease, viewport={"width": 360, "height": 700}, color_scheme="dark") as (page, _):
        titles = page.locator(".node h2")
        expect(titles).to_have_count(2)
        page.keyboard.type("/CHAT")
        expect(titles).to_have_text([nodes[0].name])
        (again := page.context.new_page()).goto(page.url)
        expect(again.locator(".node h2")).to_have_text([nodes[0].name])
        again.close()

        page.keyboard.type(" nothing")
        page.get_by_role("link", name="Clear the filters").press("Enter")
        page.get_by_label("Model").select_option("T4")
        expect(titles).to_have_text([nodes[1].name])
        assert page.url.endswith("#/cards?model=T4")
        page.go_back()
        expect(titles).to_have_count(2)

        for name, sign in {"Queue": ".why", "Teams": ".empty", "Waste": ".empty", "Cards": ".grid"}.items():
            page.get_by_role("navigation", name="Views").get_by_role("link", name=name).press("Enter")
            expect(page.locator(sign)).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 22, 20)")
        page.get_by_role("button", name="Light theme").press("Enter")
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 246, 245)")


def test_a_tenant_gets_a_page_of_their_own_holders(scene, member):
    scene.node("16Gi")
    team = scene.team({"guaranteed": 1}, namespaces=[scene.namespace])
    scene.running_pod("8Gi", name="mine", uses="2Gi")
    scene.running_pod("8Gi", name="secret", namespace=scene.new_namespace())
    scene.pod("99Gi", name="huge").wait_pending("NeverFits")
    scene.quota("200Gi")
    with opened(member) as (page, _):
        shown = {"Cards": "2Gi of 8Gi", "Queue": "You may not read GPULedgers", "Teams": team.name, "Waste": "Pod/mine"}
        for name, text in shown.items():
            tab(page, name)
            expect(page.locator("main > :not(.filters)", has_text=text)).to_be_visible()
            assert "secret" not in page.content()


def test_it_says_when_it_has_lost_the_cluster_or_the_command_and_recovers(cluster, scene, gpulease):
    scene.node("16Gi")
    with opened(gpulease) as (page, running):
        cluster.stop("apiserver")
        expect(page.get_by_role("alert")).to_contain_text("Out of date")
        cluster.start("apiserver")
        scene.node("16Gi", wait=False)
        expect(page.locator(".node")).to_have_count(2)
        expect(page.get_by_text("● Live")).to_be_visible()

        cluster.stop("operator")
        expect(page.get_by_role("alert")).to_contain_text("no gpulease operator runs")
        cluster.start("operator")
        expect(page.get_by_text("● Live")).to_be_visible()
        with cluster.frozen("etcd"):
            expect(page.get_by_role("alert")).to_contain_text("cannot read its storage")
        expect(page.get_by_text("● Live")).to_be_visible()

        running.process.send_signal(signal.SIGINT)
        assert running.wait() == 0
        expect(page.get_by_role("alert")).to_contain_text("Lost kubectl gpulease ui. Is it still running?")


def test_only_the_browser_with_the_ticket_is_answered(scene, gpulease):
    scene.node("16Gi")
    with opened(gpulease) as (page, running):
        used, fresh = eventually(lambda: len(links(running)) == 2 and links(running))
        base, key = used.partition("#")[0], page.evaluate("localStorage['gpulease.key']")
        with httpx.Client(base_url=base, trust_env=False) as http:
            own = {"Authorization": f"Bearer {key}"}
            answer = http.get("api/cards", headers=own | {"Origin": "https://other.example"})
            assert answer.status_code == 200 and "access-control-allow-origin" not in answer.headers
            assert http.get("api/cards").status_code == 401
            assert http.get("api/cards", headers={"Authorization": "Bearer é".encode()}).status_code == 401
            assert http.get("api/cards", headers=own | {"Host": "other.example"}).status_code == 421
            assert http.post("api/cards", headers=own).status_code == 405
            assert http.get("api/why/a/Pod/b", headers=own).status_code == 404
        assert "cannot listen on port" in gpulease.shell("gpulease", "ui", f"--port={httpx.URL(base).port}").stderr

        other = page.context.browser.new_page()
        for link in (used, f"{base}#/queue?q=shared"):
            other.goto("about:blank")
            other.goto(link)
            expect(other.get_by_role("alert")).to_contain_text("has no key")
        other.goto(fresh)
        expect(other.get_by_label("Search")).to_have_value("shared")


def test_a_filter_keeps_the_count_a_search_leads_on_and_the_focus_stays(scene, gpulease):
    node = scene.node("16Gi", "16Gi", "16Gi")
    scene.running_pod("4Gi", name="chat", uses="0", utilisation=70)
    gpulease("cordon", node.name, "--gpu", "2")
    member = scene.gang(2, "99Gi")[0]
    scene.pod("98Gi", name="later").wait_pending("NeverFits")

    with opened(gpulease) as (page, _):
        expect(page.locator(".totals")).to_contain_text("1 closed")
        page.get_by_label("Search").fill("chat")
        expect(page.locator(".card")).to_have_count(1)
        expect(page.locator(".node header")).to_contain_text("3 \N{MULTIPLICATION SIGN} A100")
        expect(page.locator(".holders")).to_contain_text("70% busy")

        page.get_by_label("Search").fill(member.name)
        page.get_by_role("link", name="See the matches in Queue").click()
        expect(page.locator(".waiter b")).to_have_text([member.gang.name])

        page.get_by_label("Search").fill("")
        page.get_by_role("link", name="later").focus()
        scene.pod("97Gi", name="urgent", priority=10)
        expect(page.locator(".waiter b").first).to_have_text("urgent")
        expect(page.get_by_role("link", name="later")).to_be_focused()

        tab(page, "Waste")
        expect(page.locator(".empty")).to_contain_text("Not judged: 1 holder")
