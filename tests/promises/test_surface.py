from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from laneway.v1 import inference_pb2, jobs_pb2
from tests.promises.surface import RECORD, facts, recorded


@pytest.fixture(scope="module")
def present():
    return facts()


def test_all_that_was_promised_still_holds(present):
    assert sorted(recorded() - present) == [], (
        "Keep these. Or, if the break helps users, put its upgrade step in CHANGELOG.md, and "
        "delete them from surface.txt."
    )


def test_nothing_became_public_unnoticed(present):
    assert sorted(present - recorded()) == [], "If these are meant to be public, run make promises."


def test_every_field_of_the_protos_is_among_those_that_buf_guards():
    def names(messages):
        return {(message.name, field.name) for message in messages for field in message.field}

    promised = FileDescriptorSet.FromString(RECORD.with_name("protos.binpb").read_bytes())
    guarded = names(message for file in promised.file for message in file.message_type)
    for module in (inference_pb2, jobs_pb2):
        present = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        assert names(present.message_type) <= guarded, "Run make promises."


@pytest.mark.parametrize("module", [inference_pb2, jobs_pb2])
def test_generated_code_keeps_its_packages(module):
    options, stem = module.DESCRIPTOR.GetOptions(), Path(module.DESCRIPTOR.name).stem
    assert (options.go_package, options.java_package) == ("laneway/v1;lanewayv1", "laneway.v1")
    assert options.java_outer_classname == stem.title()
