file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(warploom_objects PRIVATE ${sources})
