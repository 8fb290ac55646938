import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.crowding import Crowd
from tests.support.page_finding import find_pages


@pytest.mark.slow
def test_no_page_makes_more_queries_when_there_are_more_rows(admin_client, emulator_url):
    def query_counts():
        counts = {}
        for path in [*plain, *linked]:
            with CaptureQueriesContext(connection) as queries:
                assert admin_client.get(path).status_code == 200
            counts[path] = len(queries)
        return counts

    crowd = Crowd(emulator_url)
    crowd.add_targets(1)
    plain, linked = find_pages(admin_client.get)
    assert {"/", "/runs/", "/studies/", "/targets/", "/what-if/", "/factsheets/"} <= set(plain)
    linked.append(crowd.target.get_absolute_url())  # Its runs grow. The target that was found has a monitor.
    with_few = query_counts()
    crowd.add_targets(3)
    crowd.add_runs(crowd.target, 5)
    crowd.add_study(crowd.target, trials=3)
    assert query_counts() == with_few


def test_a_studys_page_makes_no_query_for_each_trial(admin_client, emulator_url):
    crowd, counts = Crowd(emulator_url), []
    for trials in (2, 12):
        study = crowd.add_study(crowd.target, trials=trials)
        with CaptureQueriesContext(connection) as queries:
            assert admin_client.get(study.get_absolute_url()).status_code == 200
        counts.append(len(queries))
    assert counts[0] == counts[1]
