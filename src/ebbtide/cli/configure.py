"""`init` and `validate`."""

import re
import shlex
from typing import Annotated

import typer

from ebbtide.cli.common import DEFAULT_CONFIG, AsJson, ConfigPath, plain_errors, print_json, printable, say
from ebbtide.model import words
from ebbtide.model.errors import ConfigError


def init(
    config: ConfigPath = DEFAULT_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a short config that works."""
    from importlib import resources

    with plain_errors(as_json):
        # Named after its file or its folder, so that two projects do not share one cluster.
        source = config.absolute().parent.name if config.name == DEFAULT_CONFIG.name else config.stem
        name = f"{re.sub(r'[^a-z0-9]+', '-', source.lower())[:40].strip('-') or 'my'}-cluster"
        file = shlex.quote(str(config))
        template = resources.files("ebbtide.cli").joinpath("starter.yaml").read_text(encoding="utf-8")
        try:
            with config.open("w" if force else "x", encoding="utf-8", errors="replace") as out:
                out.write(template.format(name=name, file=printable(file).replace("\n", " ")))
        except FileExistsError:
            raise ConfigError(f"{config} exists; pass --force to overwrite it") from None
        except OSError as error:
            raise ConfigError(f"cannot write {config}: {error.strerror}") from None
    if as_json:
        print_json({"path": str(config), "name": name})
    else:
        print(printable(f"Wrote {config}. Next: ebbtide run {file} -- python your_script.py"))


def validate(config: ConfigPath = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Check a config, offline and without starting anything."""
    from ebbtide.config.loading import load_file

    with plain_errors(as_json, valid=False):
        loaded = load_file(config)
    spec = loaded.spec
    if as_json:
        print_json(
            {
                "valid": True,
                "name": spec.name,
                "node_types": list(spec.node_types),
                "warnings": loaded.warnings,
            }
        )
        return
    for warning in loaded.warnings:
        say(f"warning: {warning}")
    print(printable(f"{config} is valid: cluster {spec.name}, {words.counted(len(spec.node_types), 'node type')}"))
