// Reads from a real cubin or real PTX what a driver would: its architecture, and each kernel's argument size.
#pragma once

#include <elf.h>
#include <stdio.h>
#include <string.h>

#include <map>
#include <string>

struct Image {
  bool is_ptx = false;
  int arch = 0;  // 90 is sm_90; 0 if this is no image
  std::map<std::string, size_t> argument_sizes;
};

// A kernel's .nv.info section is a list of (format, attribute, 16 bits), where format 4 has that much more.
inline size_t argument_size_in(const unsigned char* info, size_t size) {
  constexpr int kWithPayload = 4, kParameterBankSize = 0x19;
  for (size_t at = 0; at + 4 <= size;) {
    const size_t value = info[at + 2] | info[at + 3] << 8;
    if (info[at + 1] == kParameterBankSize) return value;
    at += 4 + (info[at] == kWithPayload ? value : 0);
  }
  return 0;
}

inline Image read_cubin(const char* data) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(data);
  if (header.e_machine != EM_CUDA) return {};
  Image image;
  image.arch = (header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags) & 0xff;
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(data + header.e_shoff);
  const std::string prefix = ".nv.info.";
  for (int i = 0; i < header.e_shnum; ++i) {
    const std::string name = data + sections[header.e_shstrndx].sh_offset + sections[i].sh_name;
    if (name.rfind(prefix, 0) != 0) continue;
    const auto* info = reinterpret_cast<const unsigned char*>(data + sections[i].sh_offset);
    image.argument_sizes[name.substr(prefix.size())] = argument_size_in(info, sections[i].sh_size);
  }
  return image;
}

inline Image read_ptx(const char* text) {
  Image image;
  image.is_ptx = true;
  if (const char* target = strstr(text, "\n.target ")) sscanf(target, " .target sm_%d", &image.arch);
  for (const char* entry = text; (entry = strstr(entry + 1, ".entry "));) {
    char name[100];
    size_t size;
    if (sscanf(entry, ".entry %99[^(](%*[^[][%zu]", name, &size) == 2) image.argument_sizes[name] = size;
  }
  return image;
}

inline Image read_image(const void* bytes) {
  const char* data = static_cast<const char*>(bytes);
  return strncmp(data, ELFMAG, SELFMAG) == 0 ? read_cubin(data) : read_ptx(data);
}
