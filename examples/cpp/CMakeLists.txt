cmake_minimum_required(VERSION 3.24)
project(spconv_example LANGUAGES CXX)

find_package(spconv 2.4 REQUIRED)

add_executable(run_network main.cpp)
target_link_libraries(run_network PRIVATE spconv::spconv)
