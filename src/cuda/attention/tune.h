#pragma once
#include <cstdlib>
#include <cstring>
#include <string>
inline int tuned(const char* prefix, const char* name, int otherwise) {  // TUNE
  const char* text = std::getenv("WARPLOOM_TUNE");
  if (text == nullptr) return otherwise;
  const std::string key = std::string(" ") + prefix + name + "=";
  const char* at = std::strstr(text, key.c_str());
  return at == nullptr ? otherwise : std::atoi(at + key.size());
}
