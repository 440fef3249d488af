---
{
  "apiVersion": "apiextensions.k8s.io/v1",
  "kind": "CustomResourceDefinition",
  "metadata": {
    "annotations": {
      "helm.sh/resource-policy": "keep"
    },
    "name": "egresspolicies.egress.internal"
  },
  "spec": {
    "group": "egress.internal",
    "names": {
      "kind": "EgressPolicy",
      "plural": "egresspolicies"
    },
    "scope": "Namespaced",
    "versions": [
      {
        "additionalPrinterColumns": [
          {
            "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status",
            "name": "Ready",
            "type": "string"
          },
          {
            "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message",
            "name": "Problem",
            "type": "string"
          },
          {
            "jsonPath": ".status.conditions[?(@.type==\"ResolvedRefs\")].message",
            "name": "Left out",
            "type": "string"
          }
        ],
        "name": "v1alpha1",
        "schema": {
          "openAPIV3Schema": {
            "properties": {
              "spec": {
                "description": "What the pods that name this policy may reach.",
                "properties": {
                  "credentials": {
                    "description": "The names of the EgressCredentials that it may use.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "http": {
                    "description": "A rule is `[METHOD ]HOST[:PORT][/PATH]` or `@preset`.",
                    "properties": {
                      "deny": {
                        "description": "These beat every other rule.",
                        "items": {
                          "type": "string"
                        },
                        "type": "array"
                      },
                      "passthrough": {
                        "description": "Hosts whose TLS is checked by name and never decrypted. This is a write grant.",
                        "items": {
                          "type": "string"
                        },
                        "type": "array"
                      },
                      "quiet": {
                        "description": "These refuse like `deny`, and are left out of a run's summary.",
                        "items": {
                          "type": "string"
                        },
                        "type": "array"
                      },
                      "read": {
                        "description": "Where reads may go.",
                        "items": {
                          "type": "string"
                        },
                        "type": "array"
                      },
                      "write": {
                        "description": "Where any request may go.",
                        "items": {
                          "type": "string"
                        },
                        "type": "array"
                      }
                    },
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "ingress": {
                    "description": "Where others may connect to it.",
                    "properties": {
                      "ports": {
                        "description": "The pod's own TCP ports.",
                        "items": {
                          "maximum": 65535,
                          "minimum": 1,
                          "type": "integer"
                        },
                        "type": "array"
                      }
                    },
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "max_tokens": {
                    "description": "The most tokens that models may read and write for each pod.",
                    "minimum": 0,
                    "type": "integer"
                  },
                  "mcp": {
                    "additionalProperties": {
                      "properties": {
                        "tools": {
                          "description": "The names of the tools, in which `*` stands for any text.",
                          "items": {
                            "type": "string"
                          },
                          "type": "array"
                        }
                      },
                      "required": [
                        "tools"
                      ],
                      "type": "object",
                      "x-kubernetes-preserve-unknown-fields": true
                    },
                    "description": "Remote MCP servers, each as `HOST[:PORT][/PATH]`, and the tools that may be called.",
                    "type": "object"
                  },
                  "mode": {
                    "description": "What becomes of a request that only lacks a rule.",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "repo": {
                    "description": "OWNER/NAME, the only repository that a GitHub token goes to.",
                    "type": "string"
                  },
                  "services": {
                    "description": "The Services that it reaches by TCP, without the proxy. This is a write grant.",
                    "items": {
                      "properties": {
                        "name": {
                          "type": "string"
                        },
                        "namespace": {
                          "description": "By default it is the policy's.",
                          "type": "string"
                        },
                        "ports": {
                          "description": "By default they are all of its TCP ports.",
                          "items": {
                            "maximum": 65535,
                            "minimum": 1,
                            "type": "integer"
                          },
                          "type": "array"
                        }
                      },
                      "required": [
                        "name"
                      ],
                      "type": "object",
                      "x-kubernetes-preserve-unknown-fields": true
                    },
                    "type": "array"
                  },
                  "tcp": {
                    "description": "Each `HOST:PORT` to which any protocol may go. This is a write grant.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  }
                },
                "type": "object",
                "x-kubernetes-preserve-unknown-fields": true
              },
              "status": {
                "type": "object",
                "x-kubernetes-preserve-unknown-fields": true
              }
            },
            "type": "object"
          }
        },
        "served": true,
        "storage": true,
        "subresources": {
          "status": {}
        }
      }
    ]
  }
}
---
{
  "apiVersion": "apiextensions.k8s.io/v1",
  "kind": "CustomResourceDefinition",
  "metadata": {
    "annotations": {
      "helm.sh/resource-policy": "keep"
    },
    "name": "egresscredentials.egress.internal"
  },
  "spec": {
    "group": "egress.internal",
    "names": {
      "kind": "EgressCredential",
      "plural": "egresscredentials"
    },
    "scope": "Cluster",
    "versions": [
      {
        "additionalPrinterColumns": [
          {
            "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status",
            "name": "Ready",
            "type": "string"
          },
          {
            "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message",
            "name": "Problem",
            "type": "string"
          }
        ],
        "name": "v1alpha1",
        "schema": {
          "openAPIV3Schema": {
            "properties": {
              "spec": {
                "description": "A key that pods use and never see. It also takes the keys of a credential in the config, but for `source`.",
                "properties": {
                  "add_headers": {
                    "additionalProperties": {
                      "type": "string"
                    },
                    "description": "Headers that every request gets, with `{key}` where the key goes.",
                    "type": "object"
                  },
                  "aliases": {
                    "description": "Further variables that hold the same placeholder.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "api": {
                    "description": "The model APIs that its hosts speak: openai, anthropic, gemini, azure, bedrock, mistral or xai.",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "endpoints": {
                    "description": "What it reaches besides inference: \"inference\" for nothing, \"all\", or a list of rules.",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "env": {
                    "description": "The variable that holds its placeholder. For a known provider, this also gives its hosts.",
                    "type": "string"
                  },
                  "headers": {
                    "description": "The headers in which the placeholder is swapped.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "hosts": {
                    "description": "Where the key may go, each as `HOST[:PORT][/PATH]`. These become readable.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "max_tokens": {
                    "description": "The most tokens that each sandbox may use with it.",
                    "minimum": 0,
                    "type": "integer"
                  },
                  "models": {
                    "description": "The models that it may use, in which `*` stands for any text. By default it is any.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "namespaceSelector": {
                    "description": "The namespaces whose policies may name it. An empty selector matches all.",
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "prefix": {
                    "description": "The start of the placeholder.",
                    "type": "string"
                  },
                  "provider_tools": {
                    "description": "The provider's open-ended tools that pass, such as web_search.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "query": {
                    "description": "The query parameters in which the placeholder is swapped.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "refuse": {
                    "description": "Rules for endpoints that would turn the key into another.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "scheme": {
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "secretRef": {
                    "description": "A Secret in the namespace that egress is installed in.",
                    "properties": {
                      "key": {
                        "type": "string"
                      },
                      "name": {
                        "type": "string"
                      }
                    },
                    "required": [
                      "name",
                      "key"
                    ],
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": true
                  },
                  "upload_hosts": {
                    "description": "With `write`, the hosts that take uploads by links from `hosts`. These become readable.",
                    "items": {
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "write": {
                    "description": "Make the hosts writable with this key.",
                    "type": "boolean"
                  }
                },
                "required": [
                  "env",
                  "secretRef",
                  "namespaceSelector"
                ],
                "type": "object",
                "x-kubernetes-preserve-unknown-fields": true
              },
              "status": {
                "type": "object",
                "x-kubernetes-preserve-unknown-fields": true
              }
            },
            "type": "object"
          }
        },
        "served": true,
        "storage": true,
        "subresources": {
          "status": {}
        }
      }
    ]
  }
}
