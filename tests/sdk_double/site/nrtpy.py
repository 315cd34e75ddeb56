"""Not AWS's `nrtpy`: the double of it in tests/sdk_double."""

from tests.sdk_double.runtime import exported_by

globals().update(exported_by(__name__))
