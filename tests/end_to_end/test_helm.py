"""The Helm chart: what it renders and refuses, and its life on a real API server, PostgreSQL and Redis."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml

from benchmarks.launchers.address import free_port
from console.retention.services import all_rules
from tests.support.chart import CHART, ROOT, Node, helm, objects_in, values_in_manual
from tests.support.cluster import ROLE, ControlPlane
from tests.support.commands import wait_for
from tests.support.prometheus import Prometheus

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")

LEAST = "image.repository=tailtuner,image.tag=v1,secretName=tailtuner"
PASSWORD, METRICS_TOKEN = "long enough for an admin", "a-token-for-prometheus"
MONITORS, SERVICE = ("/apis/monitoring.coreos.com/v1", "servicemonitors"), "tailtuner.tailtuner.svc:8000"


def rendered(folder, *flags):
    result = helm(folder, "template", "tailtuner", CHART, "--set", LEAST, *flags)
    assert result.returncode == 0, result.stderr
    return objects_in(result.stdout)


def pods_in(objects):
    return {
        name: each["spec"]["template"]["spec"]
        for (_, name), each in objects.items()
        if "template" in each.get("spec", {})
    }


def test_the_manuals_values_pass_the_strict_lint(tmp_path):
    (tmp_path / "values.yaml").write_text(values_in_manual())
    linted = helm(tmp_path, "lint", "--strict", CHART, "--values", tmp_path / "values.yaml")
    assert (linted.returncode, linted.stderr) == (0, ""), linted.stdout


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("wroker.replicas=2", "'wroker' not allowed"),
        ("beat.replicas=2", "'replicas' not allowed"),
        ("deployments[0].name=vllm,deployments[0].namespace=a,deployments[0].pacth=true", "'pacth' not allowed"),
        ("env.TAILTUNER_LEASE=60", "'TAILTUNER_LEASE' not allowed"),
        ("secrets.DATABASE_URL=postgresql://u:hush@db/t", "want object"),
        ("url=tailtuner.example.com", "does not match"),
        ("image.tag=", "set image.repository and image.tag"),
        ("secretName=", "set secretName"),
        ("env.TAILTUNER_SECRET_KEY=hush", "Put it in a Secret"),
        ("env.REDIS_URL=redis://hush", "Put it in a Secret"),
        ("env.PIP_INDEX_URL=https://u:hush@index", "Put it in a Secret"),
        ("ingress.enabled=true", "Set url"),
        ("ingress.enabled=true,ingress.tlsSecretName=tls,url=http://a.example.com", "Write https://"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(tmp_path, setting, words):
    refused = helm(tmp_path, "template", "tailtuner", CHART, "--set", LEAST, "--set", setting)
    assert (refused.returncode, words in refused.stderr, "hush" in refused.stderr) == (1, True, False), refused.stderr


def test_every_setting_of_the_manual_can_be_given(tmp_path):
    table = (ROOT / "docs/reference/operations.md").read_text().partition("| Only for Compose")[0]
    names = {*re.findall(r"^\| `(TAILTUNER_\w+)`", table, re.MULTILINE), *(rule.variable for rule in all_rules())}
    names = {name for name in names if not name.endswith(("_HOME", "_KEY", "_TOKEN", "_STDERR"))}
    given = ",".join(f"env.{name}=given" for name in names)
    [web] = pods_in(rendered(tmp_path, "--set", given))["tailtuner-web"]["containers"]
    assert {each["name"] for each in web["env"] if each.get("value", "").endswith("given")} == names


def test_by_default_no_pod_has_a_token_a_cpu_limit_or_a_writable_root(tmp_path):
    objects = rendered(tmp_path)
    assert {kind for kind, _ in objects} == {"Deployment", "Job", "Service"}
    assert len(pods_in(objects)) == 4
    for pod in pods_in(objects).values():
        [container] = pod["containers"]
        assert (pod["automountServiceAccountToken"], pod["enableServiceLinks"]) == (False, False)
        assert (container["securityContext"]["readOnlyRootFilesystem"], list(container["resources"])) == (
            True,
            ["requests"],
        )


def test_a_key_that_is_left_with_no_value_counts_as_empty(tmp_path):
    keys = [key for key, value in yaml.safe_load((CHART / "values.yaml").read_text()).items() if value in ([], {})]
    (tmp_path / "values.yaml").write_text("".join(f"{key}:\n" for key in [*keys, "env"]))
    assert rendered(tmp_path, "--values", tmp_path / "values.yaml").keys() == rendered(tmp_path).keys()


def test_a_secret_can_come_from_another_secret_and_key(tmp_path):
    pods = pods_in(rendered(tmp_path, "--set", "secrets.DATABASE_URL.name=postgres-app,secrets.DATABASE_URL.key=uri"))
    for pod in pods.values():
        env = {each["name"]: each.get("valueFrom", {}).get("secretKeyRef") for each in pod["containers"][0]["env"]}
        assert env["DATABASE_URL"] == {"name": "postgres-app", "key": "uri"}
        assert env["REDIS_URL"] == {"name": "tailtuner", "key": "REDIS_URL"}


def test_each_worker_has_a_lasting_host_name_of_its_own(tmp_path):
    names = [pod.get("hostname") for pod in pods_in(rendered(tmp_path, "--set", "worker.replicas=2")).values()]
    assert sorted(filter(None, names)) == ["tailtuner-worker-0", "tailtuner-worker-1"]


def test_maintenance_leaves_one_idle_pod_and_no_migration(tmp_path):
    objects = rendered(tmp_path, "--set", "maintenance=true,worker.replicas=3")
    [left] = [
        name for (_, name), each in objects.items() if "template" in each["spec"] and each["spec"].get("replicas", 1)
    ]
    [container] = pods_in(objects)[left]["containers"]
    assert (left, container["command"][0], "livenessProbe" in container) == ("tailtuner-worker-0", "sleep", False)


def test_a_workers_whole_role_is_the_one_that_is_shipped_as_a_file(tmp_path):
    whole = {"namespace": "a", "name": "vllm", "patch": True, "podMetrics": True, "inferenceService": "vllm"}
    objects = rendered(tmp_path, "--set-json", f"deployments={json.dumps([whole])}")
    shipped = objects_in(ROLE.read_text())["Role", "tailtuner"]
    assert objects["Role", "default:tailtuner-worker:vllm"]["rules"] == shipped["rules"]


@dataclass
class Release:
    plane: ControlPlane
    node: Node
    folder: Path
    database_url: str
    notes: str = ""

    def helm(self, *arguments):
        return helm(self.folder, *arguments, "--namespace", "tailtuner")

    def upgrade(self, *flags):
        values = self.folder / "values.yaml"
        return self.helm("upgrade", "--install", "tailtuner", CHART, "--values", values, "--timeout", "2m", *flags)

    def listed(self, api, kind):
        return self.plane.send("GET", f"{api}/{kind}", labelSelector="app.kubernetes.io/name=tailtuner")["items"]

    def images(self):
        return {
            each["spec"]["template"]["spec"]["containers"][0]["image"]
            for each in self.listed("/apis/apps/v1", "deployments")
        }


def add_service_monitors(plane):
    """With no schema: the operator's is not ours to ship."""
    names = {"plural": "servicemonitors", "kind": "ServiceMonitor"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names, "versions": [version]}
    definition = {"metadata": {"name": "servicemonitors.monitoring.coreos.com"}, "spec": spec}
    plane.send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)


@pytest.fixture(scope="class")
def release(postgres, redis, tmp_path_factory):
    """Installed with the manual's values."""
    if not shutil.which("kube-apiserver"):
        pytest.skip("kube-apiserver is not on PATH")
    folder, database_url = tmp_path_factory.mktemp("release"), postgres.new_database()
    with ControlPlane("deployment,replicaset,job,garbagecollector") as plane, Node(plane, "tailtuner", folder) as node:
        add_service_monitors(plane)
        for name in ("tailtuner", "staging", "serving"):
            labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
            plane.send("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        secrets = {
            "TAILTUNER_SECRET_KEY": "the key",
            "another": "another key",
            "TAILTUNER_METRICS_TOKEN": METRICS_TOKEN,
        }
        secrets |= {"DATABASE_URL": database_url, "REDIS_URL": redis.url.removesuffix("0") + "9", "empty": ""}
        plane.send(
            "POST", "/api/v1/namespaces/tailtuner/secrets", {"metadata": {"name": "tailtuner"}, "stringData": secrets}
        )
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(plane.kubeconfig())
        (folder / "values.yaml").write_text(values_in_manual())
        made = Release(plane, node, folder, database_url)
        installed = made.upgrade("--wait")
        assert (installed.returncode, installed.stderr) == (0, ""), [pod.log for pod in node.pods.values()]
        made.notes = installed.stdout
        yield made


@pytest.fixture(scope="class")
def prometheus(release):
    """Given two pods, and the ServiceMonitor's relabelling. Loopback stands for the Service's name."""
    [monitor], web = release.listed(*MONITORS), release.node.newest("web")
    rules = json.dumps(monitor["spec"]["endpoints"][0]["relabelings"]).replace("targetLabel", "target_label")
    pods = [{"targets": [f"127.0.0.1:{port}"], "labels": {"pod": f"web-{port}"}} for port in (free_port(), free_port())]
    scrape = {"static_configs": pods, "authorization": {"credentials": METRICS_TOKEN}, "follow_redirects": False}
    scrape["relabel_configs"] = json.loads(rules.replace(SERVICE, web.url.removeprefix("http://")))
    with Prometheus({"monitor": ([], scrape)}) as server:
        yield server


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("prometheus")  # From the start, since it takes 5 s to find its targets.
class TestARelease:
    """In the order of its life, since an install takes a quarter of a minute."""

    def test_its_pods_are_admitted_as_restricted_and_the_migration_comes_first(self, release):
        migration, *services = release.node.pods.values()
        assert (migration.name, migration.log) == ("migration", "The database is ready for this release.\n")
        assert sorted(pod.name for pod in services if pod.is_ready) == ["beat", "web", "worker"]
        lax = {"metadata": {"name": "lax"}, "spec": {"containers": [{"name": "lax", "image": "lax"}]}}
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            release.plane.send("POST", "/api/v1/namespaces/tailtuner/pods", lax)
        stored = release.helm("get", "all", "tailtuner").stdout
        assert ("secretKeyRef" in stored, METRICS_TOKEN in stored, release.database_url in stored) == (
            True,
            False,
            False,
        )

    def test_the_notes_make_an_admin_who_can_log_in_through_the_ingress(self, release):
        command = re.search(r"exec -it deploy/tailtuner-worker-0 -- (.*)", release.notes)[1]
        assert release.node.newest("worker").exec(shlex.split(command), input=PASSWORD).returncode == 0
        [ingress] = release.listed("/apis/networking.k8s.io/v1", "ingresses")
        host = ingress["spec"]["rules"][0]["host"]
        headers = {"host": host, "origin": f"https://{host}", "x-forwarded-proto": "https"}
        with httpx.Client(base_url=release.node.newest("web").url, headers=headers, trust_env=False) as proxy:
            token = proxy.get("/login/").cookies["tailtuner_csrf"]
            form = {"username": "admin", "password": PASSWORD, "csrfmiddlewaretoken": token}
            login = proxy.post("/login/", data=form, headers={"cookie": f"tailtuner_csrf={token}"})
        assert (login.status_code, "tailtuner_session" in login.cookies) == (302, True)

    def test_each_pod_may_do_only_what_its_work_needs(self, release):
        def may(pod, verb, resource, namespace, name=""):
            account = release.node.newest(pod).spec["serviceAccountName"]
            resource, _, subresource = resource.partition("/")
            resource, _, group = resource.partition(".")
            what = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
            spec = {"user": f"system:serviceaccount:tailtuner:{account}"}
            spec |= {"resourceAttributes": what | {"namespace": namespace, "name": name}}
            review = release.plane.send("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
            return review["status"]["allowed"]

        everyone = ["web", "beat", "worker"]
        allowed = {
            "get deployments.apps staging vllm": everyone,
            "get deployments.apps serving llama-predictor": everyone,
            "get inferenceservices.serving.kserve.io serving llama": everyone,
            "patch deployments.apps staging vllm": ["worker"],
            "list replicasets.apps serving": ["worker"],
            "list pods serving": ["worker"],
            "get pods/log serving": ["worker"],
            "get pods/proxy staging": ["worker"],
            "get pods/proxy serving": [],
            "patch deployments.apps serving llama-predictor": [],
            "patch inferenceservices.serving.kserve.io serving llama": [],
            "get deployments.apps staging another": [],
            "get deployments.apps serving vllm": [],
            "delete deployments.apps staging vllm": [],
            "create pods/exec staging": [],
            "get secrets staging": [],
            "get secrets tailtuner": [],
            "list pods tailtuner": [],
        }
        assert {ask: [pod for pod in everyone if may(pod, *ask.split())] for ask in allowed} == allowed
        assert release.node.newest("migration").spec["automountServiceAccountToken"] is False

    def test_an_outage_of_the_database_restarts_nothing(self, release, postgres):
        web, worker = release.node.newest("web"), release.node.newest("worker")
        postgres.stop()
        try:
            assert not web.passes("readinessProbe")
            assert (web.passes("livenessProbe"), worker.passes("livenessProbe")) == (True, True)
        finally:
            postgres.start()
        assert (web.passes("readinessProbe"), len(release.node.running())) == (True, 3)

    @pytest.mark.parametrize(
        ("setting", "words"),
        [
            ("secretName=absent", "has no Secret absent"),
            ("secrets.DATABASE_URL.key=empty", "nothing under the key empty"),
        ],
    )
    def test_a_missing_secret_is_refused_at_once(self, release, setting, words):
        assert words in release.upgrade("--set", setting).stderr

    def test_a_failed_migration_stops_the_upgrade(self, release):
        before = release.node.running(), release.images()
        refused = release.upgrade("--set", "image.tag=v2,secrets.TAILTUNER_SECRET_KEY.key=another")
        assert (refused.returncode, "pre-upgrade hooks failed" in refused.stderr) == (1, True), refused.stderr
        assert "adopt-key" in release.node.newest("migration").log
        assert (release.node.running(), release.images()) == before

    def test_prometheus_scrapes_several_web_pods_as_one_target(self, release, prometheus):
        [monitor], web = release.listed(*MONITORS), release.node.newest("web")
        [service], [endpoint] = release.listed("/api/v1", "services"), monitor["spec"]["endpoints"]
        assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert endpoint["port"] == service["spec"]["ports"][0]["name"]
        assert endpoint["authorization"] == {"credentials": {"name": "tailtuner", "key": "TAILTUNER_METRICS_TOKEN"}}
        headers = {"authorization": f"Bearer {METRICS_TOKEN}", "host": SERVICE}
        assert httpx.get(web.url + endpoint["path"], headers=headers, trust_env=False).status_code == 200
        wait_for(lambda: prometheus.query("count_over_time(tailtuner_workers[1m]) > 1 and tailtuner_workers"))
        assert prometheus.query("count by (job) (up)") == [({"job": "tailtuner/tailtuner"}, 1)]

    def test_an_upgrade_migrates_first_and_never_has_two_beats(self, release):
        old, count = {pod.name: pod for pod in release.node.running()}, len(release.node.pods)
        upgraded = release.upgrade("--set", "image.tag=v2", "--wait")
        assert upgraded.returncode == 0, upgraded.stderr
        migration, *services = list(release.node.pods.values())[count:]
        assert (migration.name, migration.beside) == ("migration", list(old.values()))
        assert [pod for pod in services if migration in pod.beside] == []
        assert old["beat"] not in release.node.newest("beat").beside
        assert old["web"] in release.node.newest("web").beside
        wait_for(lambda: release.node.running() == services)
        assert (old["worker"].process.returncode, release.images()) == (0, {"registry.example.com/tailtuner:v2"})

    def test_a_rollback_past_a_migration_is_refused_while_the_pods_serve(self, release):
        before = release.node.running(), release.images()
        with psycopg.connect(release.database_url, autocommit=True) as database:
            database.execute("INSERT INTO django_migrations (app, name, applied) VALUES ('runs', '9999_newer', now())")
            refused = release.helm("rollback", "tailtuner", "1")
            database.execute("DELETE FROM django_migrations WHERE name = '9999_newer'")
        migration = release.node.newest("migration")
        assert (refused.returncode, migration.container["image"][-3:]) == (1, ":v1")
        assert "A newer release has migrated this database" in migration.log
        assert (release.node.running(), release.images()) == before

    def test_an_uninstall_removes_its_pods_and_roles_and_leaves_the_secret(self, release):
        assert release.helm("uninstall", "tailtuner").returncode == 0
        wait_for(lambda: not release.node.running(), 60)
        assert not release.node.newest("worker").passes("livenessProbe")
        left = [("/api/v1", "services"), ("/api/v1", "serviceaccounts"), ("/apis/apps/v1", "deployments")]
        left += [("/apis/rbac.authorization.k8s.io/v1", kind) for kind in ("roles", "rolebindings")]
        assert [each for place in left for each in release.listed(*place)] == []
        [secret] = release.plane.send("GET", "/api/v1/namespaces/tailtuner/secrets")["items"]
        assert secret["metadata"]["name"] == "tailtuner"
