# Just the fields of Kubeflow's kind that slurmkit renders. The tests check each template as a PodTemplate.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: pytorchjobs.kubeflow.org}
spec:
  group: kubeflow.org
  scope: Namespaced
  names: {kind: PyTorchJob, plural: pytorchjobs, singular: pytorchjob}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [pytorchReplicaSpecs]
              properties:
                runPolicy:
                  type: object
                  properties:
                    cleanPodPolicy: {type: string, enum: [All, Running, None]}
                    schedulingPolicy:
                      type: object
                      properties: {minAvailable: {type: integer}, queue: {type: string}}
                pytorchReplicaSpecs:
                  type: object
                  required: [Master]
                  properties:
                    Master: &replicas
                      type: object
                      properties:
                        replicas: {type: integer, minimum: 1}
                        restartPolicy: {type: string, enum: [Always, OnFailure, Never, ExitCode]}
                        template: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    Worker: *replicas
