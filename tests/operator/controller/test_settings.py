import pytest

from laststep_operator.settings import Settings

LEAST = {
    "LASTSTEP_IMAGE": "laststep:1",
    "LASTSTEP_OPERATOR_NAMESPACE": "laststep",
    "LASTSTEP_OPERATOR_POD": "operator-0",
    "LASTSTEP_STORE_ENDPOINTS": "http://127.0.0.1:2379",
}


def test_unset_variables_get_their_defaults():
    settings = Settings.from_environ(LEAST)
    assert (settings.metrics_port, settings.manages_store) == (8080, False)
    assert settings.metrics_address is None  # A kubelet may probe over IPv6.


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LASTSTEP_IMAGE", ""),
        ("LASTSTEP_IMAGE_PULL_POLICY", "Sometimes"),
        ("LASTSTEP_METRICS_PORT", "tcp://10.0.0.1:80"),
        ("LASTSTEP_MAX_RUNNING_JOBS", "0"),
        ("LASTSTEP_NAMESPACES", "team,team-*"),
        ("LASTSTEP_NOTICES", "{"),
        ("LASTSTEP_COST", '{"prices": {"big": {"spot": -1}}}'),
        ("LASTSTEP_METRICS_FROM", "monitoring"),
        ("LASTSTEP_STORE_QUOTA_BYTES", "2Gi"),
        ("LASTSTEP_STORE_MANAGE_AUTH", "maybe"),
        ("LASTSTEP_STORE_MANAGE_AUTH", "true"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        Settings.from_environ(LEAST | {name: value})
