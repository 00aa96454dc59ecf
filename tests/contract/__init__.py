import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{name}"
        for name in ("caching", "completions", "marks", "rejections", "structured_output")
    )
)
