// Names the rest of a scope "spconv::<name>" in torch.profiler. With no profiler on, it costs one thread-local read.
// Work that is also a registered operator takes the operator's name, so that the profiler counts the two as one.
#pragma once

#include <ATen/record_function.h>

#define SPCONV_RECORD(name) RECORD_FUNCTION("spconv::" name, std::vector<c10::IValue>())
