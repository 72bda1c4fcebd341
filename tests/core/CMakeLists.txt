file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(spconv_tests ${test_sources})
target_include_directories(spconv_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(spconv_tests PRIVATE spconv GTest::gtest_main)
# Unoptimized and in one unit, so that GoogleTest's headers are compiled once and quickly.
target_compile_options(spconv_tests PRIVATE -O0)
set_target_properties(spconv_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 UNITY_BUILD_RELOCATABLE ON
                                              RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_test(NAME core COMMAND spconv_tests)

if(SPCONV_CUDA)
  # Links its own copy of the probe kernel, built for one old GPU alone, in place of the library's.
  add_executable(spconv_other_gpu_test other_gpu/test.cpp ${PROJECT_SOURCE_DIR}/cuda/runtime/probe.cu)
  target_include_directories(spconv_other_gpu_test PRIVATE ${PROJECT_SOURCE_DIR}/cuda ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(spconv_other_gpu_test PRIVATE spconv GTest::gtest_main)
  set_target_properties(spconv_other_gpu_test PROPERTIES CUDA_ARCHITECTURES 75-real CUDA_RUNTIME_LIBRARY Shared)
  add_dependencies(spconv_tests spconv_other_gpu_test)
  add_test(NAME other_gpu COMMAND spconv_other_gpu_test)
endif()
