find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(spconv_tests ${test_sources})
target_include_directories(spconv_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(spconv_tests PRIVATE spconv GTest::gtest_main)
# Unoptimized and in one unit, so that GoogleTest's headers are compiled once and quickly.
target_compile_options(spconv_tests PRIVATE -O0)
set_target_properties(spconv_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                              RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_test(NAME core COMMAND spconv_tests)
