"""Column names that indicate an identifier or a label."""

import pytest

from streamscale.fitting.identifiers import is_identifier_name

IDS = ["id", "ID", "user_id", "VendorID", "PULocationID", "userId", "item-id"]
POSTAL = ["zipcode", "ZipCode", "zip", "zip_code", "postal_code", "Postcode", "store_zip"]
PREFIXED = ["ID_Cliente", "id_user", "IdCliente", "IDCliente", "id2", "Postal Code Origin"]
OTHERS = ["uv_index", "paid", "PAID", "id_count", "code", "area_code", "class_size", "gzip", "温度"]


@pytest.mark.parametrize("name", [*IDS, *POSTAL, *PREFIXED, "index", "label", "Target", "class"])
def test_identifier_names_are_recognized(name):
    assert is_identifier_name(name)


@pytest.mark.parametrize("name", [*OTHERS, "idle_time", "IDEAL", "zip_population", "zipper", "_"])
def test_measurement_names_are_not_identifiers(name):
    assert not is_identifier_name(name)
