"""What commands share: the options of Engine.load, and the forms of a question given as a flag."""

from typing import Annotated

from typer import Option

FORMS = {
    "noul": "id=question",
    "choice": "id=question|key:description,key",
    "score": "id=question|low,high",
}

Model = Annotated[str, Option("--model", metavar="MODEL", help="Hugging Face id or local folder.")]
Device = Annotated[str, Option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:N or mps.")]
Dtype = Annotated[str, Option("--dtype", metavar="DTYPE", help="auto, float32, bfloat16 or float16.")]
TokenBudget = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Most tokens in one pass; lower it to save memory."),
]
