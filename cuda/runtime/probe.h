// The probe kernel's limit on threads tells whether the image that a device has loaded was compiled for sm_90a.
#pragma once

namespace spconv::cuda {

constexpr int kProbeThreadsWithWgmma = 128;
constexpr int kProbeThreadsWithout = 64;

}  // namespace spconv::cuda
