"""Not AWS's `nki.runtime`: the double of it in tests/sdk_double."""

from tests.sdk_double.runtime import exported_by

globals().update(exported_by(__name__))
