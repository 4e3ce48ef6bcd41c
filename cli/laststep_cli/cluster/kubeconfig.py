"""Finds the cluster, the credentials and the namespace that kubectl would use."""

# The `kubernetes` package's loaders have no annotations.
# mypy: allow-untyped-calls

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import yaml
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from laststep_cli.terminal import CommandError, print_error

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _Configuration(Configuration):
    """A client configuration that, like kubectl, ignores the newline at the end of a token file."""

    def get_api_key_with_prefix(self, identifier: str, alias: str | None = None) -> str | None:
        """Returns the value of the Authorization header, without surrounding white space."""
        token = super().get_api_key_with_prefix(identifier, alias)
        return token and token.strip()


def load_configuration(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    """Returns the client configuration and the default namespace, for kubectl's two flags.

    Inside a pod that has no kubeconfig, both come from the pod's service account.
    """
    settings, files = _Configuration(), _files(kubeconfig)
    with _reporting_errors(files):
        merger = KubeConfigMerger(files)
        if merger.config is None:
            if kubeconfig or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise CommandError(
                    f"there is no kubeconfig at {files}: set KUBECONFIG, or give --kubeconfig"
                )
            config.load_incluster_config(settings)
            return settings, _POD_NAMESPACE.read_text().strip()
        # Of several files kubectl obeys the first that names a context, and the package the last.
        named = (merger.config_files[path].get("current-context") for path in merger.paths)
        if not (context := context or next(filter(None, named), None)):
            raise CommandError(f"{files} has no current context: give --context")
        if context not in [each["name"] for each in merger.config["contexts"]]:
            raise CommandError(
                f"{files} has no context named {context}: see `kubectl config get-contexts`"
            )
        loader = KubeConfigLoader(
            merger.config, context, config_base_path=None, config_persister=lambda: _save(merger)
        )
        loader.load_and_set(settings)
    return settings, loader.current_context["context"].get("namespace") or "default"


def context_names(kubeconfig: str | None) -> list[str]:
    """Returns the names of all contexts in the given kubeconfig, or else in the default one."""
    with _reporting_errors(files := _files(kubeconfig)):
        merged = KubeConfigMerger(files).config
    return [each["name"] for each in merged["contexts"]] if merged else []


def _files(kubeconfig: str | None) -> str:
    """Returns the paths of the kubeconfig files to read, separated by colons."""
    return kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"


@contextlib.contextmanager
def _reporting_errors(files: str) -> Iterator[None]:
    """Turns an error from reading the kubeconfig into a `CommandError` that names the files."""
    try:
        yield
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError) as error:
        raise CommandError(f"cannot use the kubeconfig {files}: {error}") from None
    except (TypeError, KeyError, AttributeError):  # The package checks no file's shape.
        raise CommandError(
            f"{files} is not a kubeconfig: check KUBECONFIG and --kubeconfig"
        ) from None


def _save(merger: KubeConfigMerger) -> None:
    """Writes a renewed OIDC login back to the kubeconfig, and only warns if that fails."""
    # Renewing a login spends its refresh token, so kubectl needs the new one.
    try:
        merger.save_changes()
    except OSError as error:
        print_error(f"cannot save the renewed login: {error}")
