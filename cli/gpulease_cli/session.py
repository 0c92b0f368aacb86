"""One command's connection to the cluster, and its failures turned into single lines."""

import asyncio
import logging
import re
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import click
from msgspec import Struct

from gpulease.kube.client import HttpApi, connect
from gpulease.kube.errors import ApiError, NoCredentials, NotFound
from gpulease.model.quantities import quoted
from gpulease.model.stored import Unreadable
from gpulease_cli.invocation import Invocation
from gpulease_cli.kubeconfig import context_and_namespace
from gpulease_cli.terminal import Terminal
from gpulease_cli.words import one_line, program

_WEBHOOK_PREFIX = re.compile(r'^admission webhook "[a-z.]*gpulease\.io" denied the request: ')
_INTERRUPTED = 130
UPGRADE = "install the version of this command that matches the cluster's gpulease"


class Failure(click.ClickException):
    """Ends the command with status 1 and one printable line."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class Session(Struct, frozen=True):
    """What every command works with: the API, the namespace and the terminal."""

    api: HttpApi
    namespace: str
    namespace_given: bool
    terminal: Terminal
    flags: str  # what a hint must repeat to reach the same cluster

    def hint(self, words: str, namespace: str | None = None) -> str:
        """A gpulease command that can be pasted."""
        return f"{program()} {words}{f' -n {namespace}' if namespace else ''}{self.flags}"


@asynccontextmanager
async def opened(invocation: Invocation) -> AsyncIterator[Session]:
    logging.basicConfig(handlers=[logging.NullHandler()])  # the libraries' logs would land in the middle of the output
    context, usual = context_and_namespace(invocation)
    namespace = invocation.namespace or usual
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
        raise Failure(f"{quoted(namespace)} is not a namespace's name; use lower-case letters, digits and dashes")
    flags = f" --context {shlex.quote(invocation.context)}" if invocation.context else ""
    flags += f" --kubeconfig {shlex.quote(str(invocation.kubeconfig))}" if invocation.kubeconfig else ""
    acting = [("User", invocation.as_user)] if invocation.as_user else []
    acting += (("Group", group) for group in invocation.as_groups or ())
    if acting and not (invocation.as_user and all(name.isprintable() for _, name in acting)):
        raise Failure("--as takes a user's name, and --as-group needs --as")
    flags += "".join(f" {'--as' if kind == 'User' else '--as-group'} {shlex.quote(name)}" for kind, name in acting)
    headers = [(f"Impersonate-{kind}", name) for kind, name in acting]
    async with AsyncExitStack() as stack:
        try:
            api = await stack.enter_async_context(connect(invocation.kubeconfig, context=context, headers=headers))
        except (TypeError, AttributeError) as error:  # how the client's loader meets an empty file or a missing entry
            raise Failure("the kubeconfig lacks a context, cluster or user; see `kubectl config view`") from error
        yield Session(api, namespace, bool(invocation.namespace), Terminal(invocation.output), flags)


def run(invocation: Invocation, work: Callable[[Session], Awaitable[None]]) -> None:
    async def main() -> None:
        async with opened(invocation) as session:
            await work(session)

    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except NoCredentials as error:
        raise Failure(str(error)) from error
    except Unreadable as error:
        raise Failure(f"the object {error}; {UPGRADE}") from error
    except ApiError as error:
        raise Failure(explained(error)) from error


def explained(error: ApiError) -> str:
    if error.status == 0:
        return f"{error.message}; check your connection and `kubectl config current-context`"
    if error.status == 401:
        return "the API server does not accept your credentials; log in to the cluster again"
    if is_unknown_resource(error):
        return "this cluster does not know gpulease's resources; install the chart, or choose another --context"
    if "failed calling webhook" in error.message and "gpulease.io" in error.message:
        return f"gpulease's webhook does not answer; run `{program()} doctor` ({error.message})"
    return _WEBHOOK_PREFIX.sub("", error.message)


def is_unknown_resource(error: ApiError) -> bool:
    """Whether the whole resource is missing, as opposed to one object."""
    texts = ("404 page not found", "the server could not find the requested resource")
    return isinstance(error, NotFound) and error.message.startswith(texts)
