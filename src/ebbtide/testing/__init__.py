"""Contract suites that every adapter passes. They need pytest."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.bed", f"{__name__}.provider_contract", f"{__name__}.scheduler_contract")
