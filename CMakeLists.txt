cmake_minimum_required(VERSION 3.21)
project(tokenloom LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
add_subdirectory(kernels)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels NB_STATIC NB_SUPPRESS_WARNINGS kernels/bindings.cpp)
target_link_libraries(_kernels PRIVATE tokenloom_kernels)
install(TARGETS _kernels LIBRARY DESTINATION tokenloom)
