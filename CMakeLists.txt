cmake_minimum_required(VERSION 3.24)
file(STRINGS python/spconv/__init__.py version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(spconv VERSION ${version} LANGUAGES CXX)

option(SPCONV_CUDA "Build the CUDA kernels" ON)
option(SPCONV_PYTHON "Build the PyTorch extension" OFF)
option(SPCONV_WHEEL "Build the core as a shared library, for the bindings of a wheel" OFF)
option(SPCONV_TESTS "Build the core's tests" OFF)
set(CMAKE_CUDA_ARCHITECTURES "75-real;80;90a-real" CACHE STRING "The GPUs to build for; the wgmma kernels need 90a")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A switch that misses a case is an error, so that a new dtype cannot be taken for an old one.
if(NOT MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Werror=switch>")
endif()

find_program(SPCONV_CCACHE ccache)
if(SPCONV_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${SPCONV_CCACHE} CACHE STRING "")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SPCONV_CCACHE} CACHE STRING "")
endif()

file(GLOB host_sources CONFIGURE_DEPENDS src/*.cpp src/cpu/*.cpp)
file(GLOB portable_sources CONFIGURE_DEPENDS src/portable/*.cpp)
if(SPCONV_WHEEL)
  add_library(spconv SHARED ${host_sources} ${portable_sources})
else()
  add_library(spconv STATIC ${host_sources} ${portable_sources})
endif()
add_library(spconv::spconv ALIAS spconv)
target_include_directories(spconv PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(spconv INTERFACE cxx_std_17)
# A row has the same bits in every tile of the CPU's kernels only if GCC fuses all their multiply-adds.
set_property(SOURCE src/cpu/line_product.cpp PROPERTY COMPILE_OPTIONS
             "$<$<CXX_COMPILER_ID:GNU>:-O3;-ffp-contract=fast;--param=avoid-fma-max-bits=0>")

if(SPCONV_CUDA)
  # Older CMakes refuse a suffix, as in 90a, while they look for the compiler, but hand it on afterwards.
  set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
  string(REGEX REPLACE "([0-9])[af]" "\\1" CMAKE_CUDA_ARCHITECTURES "${architectures}")
  enable_language(CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
  find_package(CUDAToolkit 12.1 REQUIRED)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cpp)
  target_sources(spconv PRIVATE ${cuda_sources})
  set_source_files_properties(${portable_sources} PROPERTIES LANGUAGE CUDA)
  target_include_directories(spconv PRIVATE cuda)
  target_compile_definitions(spconv PUBLIC SPCONV_CUDA)
  target_compile_options(spconv PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_link_libraries(spconv PUBLIC CUDA::cudart CUDA::cublas)
  set_target_properties(spconv PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
  string(REPLACE ";" " " targets "${CMAKE_CUDA_ARCHITECTURES}")
  set_property(SOURCE cuda/runtime/launch.cpp PROPERTY COMPILE_DEFINITIONS SPCONV_TARGETS="${targets}")
endif()

include(cmake/dependencies.cmake)

# The extension reads no network, so pip's build needs no JSON library.
if(SPCONV_TESTS OR NOT SPCONV_PYTHON)
  spconv_need_json()
  file(GLOB network_sources CONFIGURE_DEPENDS src/network/*.cpp)
  target_sources(spconv PRIVATE ${network_sources})
  # For these sources alone: the others need not be compiled again, and the package does not depend on it.
  set_property(SOURCE ${network_sources} PROPERTY INCLUDE_DIRECTORIES
               $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)
  include(cmake/install.cmake)
endif()

if(SPCONV_TESTS)
  spconv_need_gtest()
  enable_testing()
  add_subdirectory(tests/core)
endif()

if(SPCONV_PYTHON)
  # TorchConfig.cmake is not used: it replaces the CUDA architectures and asks for libraries that are not needed here.
  set(SPCONV_TORCH_DIR "" CACHE PATH "The folder of the torch package")
  set(SPCONV_TORCH_VERSION "" CACHE STRING "torch.__version__")
  set(SPCONV_TORCH_CXX11_ABI 1 CACHE STRING "torch.compiled_with_cxx11_abi(), as 0 or 1")
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(OpenMP REQUIRED COMPONENTS CXX)

  file(GLOB torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${torch_sources})
  # Most of a file's time goes to PyTorch's headers and templates, so files that use the same ones compile as one.
  set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  foreach(group "module|declared|gpus|int8|interop|outside_grid|toolbox|waiting|watchers"
                "convolution|batch_norm|dense|norm_operators|operators|pooling" "context|carried|rulebook|voxelizer")
    set(members ${torch_sources})
    list(FILTER members INCLUDE REGEX "/(${group})[.]cpp$")
    string(REGEX MATCH "[a-z]+" name ${group})
    set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${name})
  endforeach()
  target_include_directories(_C SYSTEM PRIVATE ${SPCONV_TORCH_DIR}/include
                                               ${SPCONV_TORCH_DIR}/include/torch/csrc/api/include)
  target_compile_definitions(spconv PUBLIC _GLIBCXX_USE_CXX11_ABI=${SPCONV_TORCH_CXX11_ABI})
  target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
  target_compile_options(_C PRIVATE -O2)
  if(SPCONV_TORCH_VERSION VERSION_GREATER_EQUAL 2.12)
    target_compile_features(_C PRIVATE cxx_std_20)
  endif()
  target_link_directories(_C PRIVATE ${SPCONV_TORCH_DIR}/lib)
  target_link_libraries(_C PRIVATE spconv OpenMP::OpenMP_CXX c10 torch_cpu torch_python)
  if(SPCONV_CUDA)
    target_link_libraries(_C PRIVATE c10_cuda torch_cuda)
  endif()
  # Importing torch loads every library that the module needs, so it carries no path to the build's.
  set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
endif()

if(SPCONV_WHEEL)
  include(cmake/wheel.cmake)
endif()
