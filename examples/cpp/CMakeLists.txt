cmake_minimum_required(VERSION 3.25)
project(causal_attention LANGUAGES CXX)

find_package(warploom 0.1 REQUIRED)

add_executable(causal_attention causal_attention.cpp)
target_link_libraries(causal_attention PRIVATE warploom::warploom)
