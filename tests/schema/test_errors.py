import json
import subprocess
import sys

from starlette.exceptions import HTTPException

from engine.errors import BusyError
from engine.schema.errors import wire_error
from engine.server.gateway import error_response


def test_a_response_is_the_wire_error():
    status, body, headers = wire_error(BusyError("full"))
    assert (status, headers) == (429, {"retry-after": "1"})
    assert json.loads(body) == {"detail": {"error_type": "rate_limit_error", "message": "full"}}
    response = error_response(BusyError("full"))
    assert (response.status_code, response.body, response.headers["retry-after"]) == (429, body, "1")


def test_starlettes_own_errors_keep_their_status_and_headers():
    response = error_response(HTTPException(405, headers={"allow": "POST"}))
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert json.loads(response.body)["detail"]["error_type"] == "api_usage_error"


def test_wire_errors_need_no_starlette():
    code = "import sys; sys.modules.update(starlette=None); import engine.schema.errors"
    subprocess.run([sys.executable, "-c", code], check=True)
