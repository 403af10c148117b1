"""`kvserve down`."""

from kvserve.cli import options as shared
from kvserve.cli.logs import NameArgument
from kvserve.cli.output import print_json
from kvserve.cli.status import warn_of


def run(name: NameArgument = None, as_json: shared.JsonOption = False) -> None:
    """Stop a server and all its processes."""
    from kvserve.runstate.record import State, all_records, find_record
    from kvserve.supervise.reservation import stop_server

    if name is None and not as_json and all(each.state is State.STOPPED for each in all_records(warn_of)):
        print("No server is running.")
        return
    record = find_record(name)
    stop_server(record)
    if as_json:
        print_json(find_record(record.name).as_json())
    else:
        print(f"{record.name} was not running." if record.state.is_final else f"Stopped {record.name}.")
