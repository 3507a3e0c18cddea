"""A list of scales, as a caller writes it in a query or a parameter."""

from cnnreg.errors import UsageError


def parse_scales(text: str) -> tuple[int, ...]:
    scales = text.replace(",", " ").split()
    if not all(scale.isdecimal() and len(scale) < 10 for scale in scales):
        raise UsageError("the parameter scales is a list of whole numbers, such as '224,256,384'")
    return tuple(map(int, scales))
