{{- $query := list }}
{{- range .Values.readyModels }}
{{- $query = append $query (printf "model=%s" (urlquery .)) }}
{{- end }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- /* With no runtime class, as under NVIDIA's NRI plugin, only this gives the pod its GPUs. */}}
{{- if and (not .Values.gpu.runtimeClassName) (eq .Values.gpu.visibleDevices "all") }}
{{- $annotations = merge $annotations (dict "nvidia.cdi.k8s.io/container.trtd" "management.nvidia.com/gpu=all") }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "trtd.name" . }}
  labels:
    {{- include "trtd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "trtd.selector" . | nindent 6 }}
      app.kubernetes.io/component: daemon
  updateStrategy:
    type: RollingUpdate
    # No surge: only one daemon can hold a node's folders.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "trtd.labels" . | nindent 8 }}
        app.kubernetes.io/component: daemon
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
        {{- with $annotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "trtd.pod" . | nindent 6 }}
      {{- include "trtd.gpuNodes" . | nindent 6 }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- if .Values.prepareHostPath }}
      initContainers:
        # The kubelet creates a host path for root, and fsGroup does not apply to one.
        - name: prepare
          {{- include "trtd.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              cd /var/lib/trtd
              mkdir -p -m 755 engines
              mkdir -p -m 750 state
              chown -h {{ int .Values.user }}:{{ int .Values.user }} engines state
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          volumeMounts:
            - {name: data, mountPath: /var/lib/trtd}
      {{- end }}
      containers:
        - name: trtd
          {{- include "trtd.container" . | nindent 10 }}
          args: [run]
          env:
            - name: NVIDIA_VISIBLE_DEVICES
              value: {{ quote .Values.gpu.visibleDevices }}
            - name: TRTD_HOST_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom: {{- include "trtd.envFrom" .Values.envFromSecrets | indent 12 }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          # The port opens after the first probe of the GPU. trtd answers within 5 seconds.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 8
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 8
            periodSeconds: 30
            failureThreshold: 4
          readinessProbe:
            httpGet:
              path: {{ printf "/readyz?%s" (join "&" $query) | trimSuffix "?" | quote }}
              port: metrics
            timeoutSeconds: 8
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            {{- include "trtd.mounts" .Values.secretFiles | nindent 12 }}
            - {name: models, mountPath: /srv/models, readOnly: true}
      volumes:
        {{- include "trtd.volumes" .Values.secretFiles | nindent 8 }}
        - name: config
          configMap: {name: {{ include "trtd.name" . }}}
        - name: data
          hostPath: {path: {{ quote .Values.hostPath }}, type: DirectoryOrCreate}
        - name: models
          {{- toYaml (.Values.modelsVolume | default (dict "emptyDir" dict)) | nindent 10 }}
