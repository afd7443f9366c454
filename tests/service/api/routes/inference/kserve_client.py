"""Call a service with KServe's own client, and print what came back. This runs in KServe's environment."""

import asyncio
import json
import sys

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput
from kserve.utils.numpy_codec import from_np_dtype


def request_for(case):
    x = np.array(case["x"], case.get("dtype", "float32"))
    given = InferInput("x", list(x.shape), from_np_dtype(x.dtype), parameters=case.get("input_parameters"))
    given.set_data_from_numpy(x, binary_data=case["binary"])
    outputs = [RequestedOutput(name, parameters) for name, parameters in case.get("outputs", {}).items()]
    request = InferRequest(
        case.get("model_in_body", case["model"]),
        [given],
        request_id=case.get("id"),
        parameters=case.get("parameters"),
        request_outputs=outputs,
        model_version="1",
    )
    return request.to_dict() if case.get("as_dict") else request


async def infer(client, url, case):
    try:
        reply = await client.infer(url, request_for(case), model_name=case["model"])
    except httpx.HTTPStatusError as error:
        return {"error": str(error)}
    arrays = {output.name: output.as_numpy() for output in reply.outputs}
    outputs = {name: [array.dtype.name, array.tolist()] for name, array in arrays.items()}
    return {"model": reply.model_name, "id": reply.id, "outputs": outputs}


async def main(url, cases):
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        found = {name: await infer(client, url, case) for name, case in cases.items()}
        models = [await client.is_model_ready(url, name) for name in ("cummin", "no_such_model")]
        found["health"] = [await client.is_server_live(url), await client.is_server_ready(url), *models]
    print(json.dumps(found))


asyncio.run(main(sys.argv[1], json.load(sys.stdin)))
