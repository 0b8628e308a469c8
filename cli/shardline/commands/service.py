"""`shardline service`: sees and stops what `serve --detach` started."""

import json
from typing import Any

import click

from shardline_core.settings import DEFAULT_SERVICE
from shardline_router.hosting.launch import ServiceReport, check_name

ray_address_flag = click.option(
    "--ray-address", default="auto", show_default=True, help="The Ray cluster: HOST:PORT or auto."
)


@click.group()
def service() -> None:
    """See and stop the services that `serve --detach` started. Run it on a node of their Ray cluster."""


@service.command()
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
@ray_address_flag
def status(name: str | None, as_json: bool, ray_address: str) -> int:
    """Show the service NAME, or all. The exit status is 0 if there is one, and each is serving or asleep."""
    from shardline_cluster.connection import connect

    with connect(ray_address):
        from shardline_cluster.service import Service, service_names
        from shardline_router.hosting.stop import report_of

        rows = [_row(each, report_of(Service(each))) for each in service_names() if name in (None, each)]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        click.echo("\n\n".join(map(_lines, rows)))
    else:
        click.echo(f"There is no service {f'{name} ' if name else ''}on this Ray cluster.")
    return int(not rows or any(row["state"] not in ("serving", "asleep") for row in rows))


@service.command()
@click.argument("name", default=DEFAULT_SERVICE)
@click.option("--force", is_flag=True, help="End open requests at once, and not after its --shutdown-seconds.")
@ray_address_flag
def stop(name: str, force: bool, ray_address: str) -> None:
    """Stop the service NAME, and free all that it holds. It is no error if there is none."""
    from shardline_cluster.connection import connect

    check_name(name)
    with connect(ray_address):
        from shardline_cluster.nodes import await_release
        from shardline_cluster.service import Service, service_names
        from shardline_router.hosting.stop import stop_service

        names = service_names()
        stop_service(Service(name), drain=not force)
        if name in names:
            await_release()
    others = f" There are: {', '.join(names)}." if names else ""
    click.echo(f"The service {name} is stopped." if name in names else f"There is no service {name}.{others}")


def _row(name: str, report: ServiceReport | None) -> dict[str, Any]:
    """Describes a service for `status`, without any of its keys."""
    if not report:
        return {"name": name, "state": "unreachable", "error": "Its router does not answer. Is its node lost?"}
    launch, names = report.launch, report.launch.identity["served_model_name"]
    return {
        "name": name,
        "state": report.state,
        "error": report.error,
        "url": launch.url,
        "grpc_port": launch.grpc_port,
        "model": next(iter(report.models), names if isinstance(names, str) else names[0]),
        "models": report.models,
        "version": report.version,
        "replicas": report.replicas,
        "node": launch.node,
        "router_pid": report.pid,
        "routers": report.routers,
        "log": launch.log_file,
        "admin_key_file": launch.key_file,
        "node_faults": report.node_faults,
    }


def _lines(row: dict[str, Any]) -> str:
    replicas = ", ".join(f"{name} {state}" for name, state in row.get("replicas", {}).items())
    models = [f"{name} {status}" for name, status in row.get("models", {}).items()]
    row = row | ({"model": None, "models": ", ".join(models)} if len(models) > 1 else {"models": None})
    routers = [
        f"{each['id']} on {each['node']}, pid {each['pid']}" if each["up"] else f"{each['id']} is down"
        for each in row.get("routers", ())
    ]
    lists = {"routers": routers, "node_faults": row.get("node_faults", ())}
    shown = row | {"replicas": replicas} | {name: f"\n{'':16}".join(lines) for name, lines in lists.items()}
    return "\n".join(f"{name.replace('_', ' '):16}{value}" for name, value in shown.items() if value)
