"""Manages etcd's access control for the operator, with one etcd user for each namespace.

Nothing is changed that is already right, since each change makes etcd rebuild its permission cache
and a new password logs out every sidecar that has the old token.
"""

import dataclasses
import hmac

from laststep_store.kv.etcd.connection import Connection
from laststep_store.kv.etcd.errors import Reason
from laststep_store.kv.etcd.gateway import Gateway, Message, Refused, prefix_range
from laststep_store.schema import keys


class Tenants:
    """Creates and removes the etcd user and role that confine a namespace to its own keys.

    Each method is safe to repeat, and may raise `StoreUnavailable`.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._own = gateway.connection

    def connection(self, namespace: str) -> Connection:
        """Returns the connection settings for a namespace's sidecars.

        The password is derived from the operator's own, so it need not be stored anywhere.
        """
        if not self._own.username:
            return self._own
        name = f"laststep-{namespace}"
        if name == self._own.username:
            name += ".jobs"  # No namespace has a dot.
        password = hmac.digest(self._own.password.encode(), name.encode(), "sha256").hex()
        return dataclasses.replace(self._own, username=name, password=password)

    async def enable_auth(self) -> None:
        """Makes the operator's own user root and turns authentication on, unless it is on."""
        if await self._accepts(self._own) is not None:
            return
        await self._set_password(self._own)
        await self._call("role/add", {"name": "root"}, unless=Reason.ROLE_EXISTS)
        await self._call("user/grant", {"user": self._own.username, "role": "root"})
        await self._call("enable", {})

    async def ensure(self, namespace: str) -> None:
        """Creates or repairs the user and role with which a namespace reaches its keys."""
        if not self._own.username:
            return
        tenant = self.connection(namespace)
        name = tenant.username
        permission = prefix_range(keys.namespace_prefix(namespace)) | {"permType": "READWRITE"}
        role = await self._call("role/get", {"role": name}, unless=Reason.ROLE_NOT_FOUND)
        if role is None:
            await self._call("role/add", {"name": name}, unless=Reason.ROLE_EXISTS)
        if permission not in (role or {}).get("perm", []):
            await self._call("role/grant", {"name": name, "perm": permission})
        user = await self._call("user/get", {"name": name}, unless=Reason.USER_NOT_FOUND)
        if user is None or await self._accepts(tenant) is False:
            await self._set_password(tenant)
        if name not in (user or {}).get("roles", []):
            await self._call("user/grant", {"user": name, "role": name})

    async def remove(self, namespace: str) -> None:
        """Deletes a namespace's user, which locks its sidecars out until `ensure` is called."""
        if self._own.username:
            name = self.connection(namespace).username
            await self._call("user/delete", {"name": name}, unless=Reason.USER_NOT_FOUND)

    async def _accepts(self, user: Connection) -> bool | None:
        """Returns whether etcd takes this user's password, or `None` if authentication is off."""
        try:
            await self._call("authenticate", _credential(user))
        except Refused as error:
            if error.reason is Reason.AUTH_NOT_ENABLED:
                return None
            if error.reason is Reason.AUTH_FAILED and user is not self._own:
                return False
            raise
        return True

    async def _set_password(self, user: Connection) -> None:
        request = _credential(user) | {"options": {"no_password": False}}
        if await self._call("user/add", request, unless=Reason.USER_EXISTS) is None:
            await self._call("user/changepw", _credential(user))

    async def _call(
        self, path: str, request: Message, unless: Reason | None = None
    ) -> Message | None:
        """Calls etcd's auth API. Returns the answer, or `None` if the error is `unless`."""
        try:
            return (await self._gateway.call(f"auth/{path}", request)).body
        except Refused as error:
            if unless and error.reason is unless:
                return None
            raise


def _credential(user: Connection) -> Message:
    return {"name": user.username, "password": user.password}
