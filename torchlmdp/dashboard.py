"""TensorBoard, set to hide nothing: python -m torchlmdp.dashboard DIR [TensorBoard's options].

Its defaults smooth the curves, leave a new best return off the chart as an outlier, and never
reload. It keeps those settings in the browser, where neither a flag nor an address reaches them.
"""

import sys
from collections.abc import Iterable
from typing import Any

from tensorboard import program
from tensorboard.plugins.base_plugin import FlagsError

_FRONT_PAGE = b"""<!doctype html><script>
const stored = JSON.parse(localStorage._tb_global_settings || "{}");
const wanted = {ignoreOutliers: false, autoReload: true, scalarSmoothing: 0};
localStorage._tb_global_settings = JSON.stringify({...stored, ...wanted});
localStorage._ignoreYOutliers = false;
location.replace("?smoothing=0&tagFilter=/return|coverage|summary#timeseries&_smoothingWeight=0");
</script>"""


def _server(tensorboard: Any, flags: Any) -> Any:
    def application(request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        if request["PATH_INFO"] != f"{flags.path_prefix}/" or request["QUERY_STRING"]:
            return tensorboard(request, respond)
        respond("200 OK", [("Content-Type", "text/html")])
        return [_FRONT_PAGE]

    return program.create_port_scanning_werkzeug_server(application, flags)


def configured(arguments: list[str]) -> program.TensorBoard:
    board = program.TensorBoard(server_class=_server)
    named = bool(arguments) and not arguments[0].startswith("-")
    board.configure(
        ["torchlmdp.dashboard", "--logdir" if named else "--logdir=outputs", *arguments]
    )
    return board


if __name__ == "__main__":
    try:
        sys.exit(configured(sys.argv[1:]).main())
    except FlagsError as error:
        sys.exit(f"Error: {error}")
